"""A search's folder under `.autotune/`: the journal from which it can resume, its log and its Optuna study."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil
import pydantic

from autotune.config import references
from autotune.config.errors import ProfileError
from autotune.config.files import display_path, write_atomically
from autotune.config.run_folders import create_run_folder, run_folders
from autotune.config.train_config import Config
from autotune.config.values import Invalid
from autotune.measure.evidence import BOOST_CONFIRM, BOOSTED, CONFIRM, COUNT_CONFIRM, COUNTED, REMATCH
from autotune.measure.records import Record, Workload

RECORD_FORMAT, RESULT_FILE = 1, "result.json"
_NOT_RESUMED = (CONFIRM, REMATCH, BOOSTED, BOOST_CONFIRM, COUNTED, COUNT_CONFIRM)

_Stored = TypeVar("_Stored")
# Fields whose name in stored records differs from their name in the code.
_STORED_NAMES = {
    "best_rate": "rival",
    "constraints": "holds",
    "few_epochs": "brief",
    "has_loading_state": "traced",
    "hotspots": "spots",
    "loader_group": "stage",
    "loader_groups": "stages",
    "memoized": "kept",
    "sample_batches": "specimens",
    "sample_costs": "reading",
    "samples_read": "drawn",
    "time_breakdown": "account",
}


@functools.cache
def _adapter(kind: Any) -> Any:
    """Return pydantic's adapter for a list of `kind`. It takes no config for a dataclass itself."""
    config = pydantic.ConfigDict(alias_generator=lambda name: _STORED_NAMES.get(name, name))
    return pydantic.TypeAdapter(list[kind], config=config)


def to_json(value: Any) -> str:
    """Serialise a dataclass. It goes through `json`, since pydantic's own refuses a file name that is not UTF-8."""
    kind: Any = type(value)
    return json.dumps(_adapter(kind).dump_python([value], by_alias=True)[0], default=os.fspath)


def from_json(kind: type[_Stored], text: bytes) -> _Stored:
    """Read what `to_json` wrote. Raises ValueError if it does not fit `kind`."""
    loaded: _Stored = _adapter(cast(Any, kind)).validate_python([json.loads(text)])[0]
    return loaded


@dataclasses.dataclass(frozen=True)
class _Header:
    """The first line of a journal."""

    format: int
    key: str  # the same for searches that can continue each other
    owner: tuple[str, int, float]  # host name, process id and its start time


def _still_running(owner: tuple[str, int, float]) -> bool:
    """Whether the search that owns a journal is still going on, in another process."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(owner[1])
        alive = process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - owner[2]) < 2
        return owner[0] == socket.gethostname() and owner[1] != os.getpid() and alive
    return False


def _search_key(config: Config, workload: Workload) -> str:
    """Return a hash that is equal for searches that can continue each other."""
    expanded = ""
    with contextlib.suppress(Invalid):
        expanded = references.expand(
            repr((config.dataset, config.step, config.command, config.arguments)), config.folder
        )
    facts = (workload.machine, workload.baseline, workload.world, workload.epoch_samples)
    same = (config.hashes, expanded, sorted(config.candidates.items()), config.gpu_busy_weight, facts)
    return hashlib.sha256(ascii((*same, "exact") if config.exact else same).encode()).hexdigest()


class SearchFolder:
    """The files of one search. Each has a folder of its own, so that two at once share nothing."""

    def __init__(self, config: Config) -> None:
        self._config = config
        with self._writing():
            self.path = create_run_folder(config)
            self.log, self._journal = self.path / "output.log", self.path / "trials.jsonl"
            self.log.touch()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Turn a failed write inside the block into an error that names the folder."""
        try:
            yield
        except OSError as error:
            raise ProfileError(
                f"{display_path(self._config.folder / '.autotune')}: cannot be written: {error.strerror}."
            ) from None

    def begin(self, workload: Workload, *, resume: bool) -> list[Record]:
        """Open the journal, and return what an interrupted search of the same workload had measured."""
        key = _search_key(self._config, workload)
        earlier = self._interrupted(key) if resume else []
        header = _Header(RECORD_FORMAT, key, (socket.gethostname(), os.getpid(), psutil.Process().create_time()))
        with self._writing():
            self._journal.write_text(json.dumps(dataclasses.asdict(header)) + "\n")
        for record in earlier:
            self.add(record)
        return earlier

    def _interrupted(self, key: str) -> list[Record]:
        """Return the usable records of the latest search with this key, unless it ended."""
        for run in run_folders(self._config):
            with contextlib.suppress(OSError, ValueError):
                first, *lines = (run / "trials.jsonl").read_bytes().split(b"\n")
                header = from_json(_Header, first)
                if header.format != RECORD_FORMAT or header.key != key or _still_running(header.owner):
                    continue
                if (run / "ended").exists():
                    return []
                records = [from_json(Record, line) for line in lines[:-1]]  # the last may be torn
                # Pairs must be measured back to back, and the user may have changed what failed or was checked.
                baselines = itertools.takewhile(
                    lambda r: r.request.kind not in ("batches", "specimens") and not r.combination, records
                )
                return [r for r in baselines if r.measurement and r.request.purpose not in _NOT_RESUMED]
        return []

    def add(self, record: Record) -> None:
        """Append a record to the journal, and any failure to the log."""
        with self._writing(), self._journal.open("ab") as file:
            file.write(f"{to_json(record)}\n".encode())
        if record.failure:
            with self._writing(), self.log.open("a", encoding="utf-8", errors="replace") as log:
                printed = record.failure.kind in ("hang", "crash", "ended")
                log.write(f"\n[autotune: {record.failure.message}]\n{'' if printed else record.failure.details}\n")

    def new_study_path(self) -> Path:
        """Return the file for the Optuna study of one more group of loaders."""
        count = len(list(self.path.glob("study*.log")))
        return self.path / (f"study-{count + 1}.log" if count else "study.log")

    def end(self, result: str | None = None) -> None:
        """Store the result's JSON, if there is one, and mark the search as not to be resumed."""
        with self._writing():
            if result:
                write_atomically(self.path / RESULT_FILE, result)
            (self.path / "ended").touch()
