"""A search's folder under `.autotune/`: its journal of records, its log and its result."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil
import pydantic

from autotune import references
from autotune.config import Config, shown
from autotune.errors import ProfileError
from autotune.explain.outcome import Outcome
from autotune.files import write_atomically
from autotune.machine import detect
from autotune.records import Record, Workload
from autotune.search.evidence import BOOST_CONFIRM, BOOSTED, CONFIRM, REMATCH
from autotune.values import Invalid

FORMAT = 1
_KEPT_RUNS = 10
_NOT_RESUMED = (CONFIRM, REMATCH, BOOSTED, BOOST_CONFIRM)

_Stored = TypeVar("_Stored")


# Through `json`, since pydantic's own refuses a file name that is not UTF-8.
def _dump(value: object) -> str:
    return json.dumps(_adapter(type(value)).dump_python(value), default=os.fspath)


def _load(kind: type[_Stored], text: bytes) -> _Stored:
    loaded: _Stored = _adapter(kind).validate_python(json.loads(text))
    return loaded


_adapter: Any = functools.cache(pydantic.TypeAdapter)


@dataclasses.dataclass(frozen=True)
class _Header:
    format: int
    key: str  # the same for searches that can continue each other
    owner: tuple[str, int, float]  # host name, process id and its start time


@dataclasses.dataclass(frozen=True)
class _Result:
    format: int
    outcome: Outcome


def _runs(config: Config) -> list[Path]:
    """Newest first."""
    return sorted((config.folder / ".autotune" / config.name).glob("2*"), reverse=True)


def _still_running(owner: tuple[str, int, float]) -> bool:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(owner[1])
        alive = process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - owner[2]) < 2
        return owner[0] == socket.gethostname() and owner[1] != os.getpid() and alive
    return False


def _search_key(config: Config, workload: Workload) -> str:
    expanded = ""
    with contextlib.suppress(Invalid):
        expanded = references.expand(
            repr((config.dataset, config.step, config.command, config.arguments)), config.folder
        )
    facts = (workload.machine, workload.baseline, workload.world, workload.epoch_samples)
    same = (config.hashes, expanded, sorted(config.candidates.items()), config.gpu_busy_weight, facts)
    return hashlib.sha256(ascii(same).encode()).hexdigest()


class RunFolder:
    """Each search has its own, so that two at once share nothing."""

    def __init__(self, config: Config) -> None:
        self._config = config
        root = config.folder / ".autotune"
        self.path = root / config.name / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{time.time_ns() % 10**9:09}"
        self.log, self._journal = self.path / "output.log", self.path / "trials.jsonl"
        with self._writing():
            self.path.mkdir(parents=True)
            (root / ".gitignore").write_text("*\n")
            self.log.touch()
        for old in _runs(config)[_KEPT_RUNS:]:
            if time.time() - old.stat().st_mtime > 7 * 86400:
                shutil.rmtree(old, ignore_errors=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ProfileError(f"{shown(self.path.parent.parent)}: cannot be written: {error.strerror}.") from None

    def begin(self, workload: Workload, *, resume: bool) -> list[Record]:
        """Open the journal. Returns what an interrupted search of the same kind had measured."""
        key = _search_key(self._config, workload)
        earlier = self._interrupted(key) if resume else []
        header = _Header(FORMAT, key, (socket.gethostname(), os.getpid(), psutil.Process().create_time()))
        with self._writing():
            self._journal.write_text(json.dumps(dataclasses.asdict(header)) + "\n")
        for record in earlier:
            self.add(record)
        return earlier

    def _interrupted(self, key: str) -> list[Record]:
        for run in _runs(self._config):
            with contextlib.suppress(OSError, ValueError):
                first, *lines = (run / "trials.jsonl").read_bytes().split(b"\n")
                header = _load(_Header, first)
                if header.format != FORMAT or header.key != key or _still_running(header.owner):
                    continue
                if (run / "ended").exists():
                    return []
                records = [_load(Record, line) for line in lines[:-1]]  # the last may be torn
                # Pairs must be measured back to back, and the user may have changed what failed or was checked.
                return [r for r in records if r.measurement and r.request.purpose not in _NOT_RESUMED]
        return []

    def add(self, record: Record) -> None:
        with self._writing(), self._journal.open("ab") as file:
            file.write(f"{_dump(record)}\n".encode())
        if record.failure:
            with self._writing(), self.log.open("a", encoding="utf-8", errors="replace") as log:
                printed = record.failure.kind in ("hang", "crash", "ended")
                log.write(f"\n[autotune: {record.failure.message}]\n{'' if printed else record.failure.details}\n")

    def new_study(self) -> Path:
        """A file for the Optuna study of one more stage."""
        count = len(list(self.path.glob("study*.log")))
        return self.path / (f"study-{count + 1}.log" if count else "study.log")

    def end(self, outcome: Outcome | None) -> None:
        """Mark the search as not to be resumed."""
        with self._writing():
            if outcome:
                write_atomically(self.path / "result.json", _dump(_Result(FORMAT, outcome)))
            (self.path / "ended").touch()


def latest_outcome(config: Config) -> Outcome:
    """The last finished search: on this kind of machine, if it has one."""
    newest = None
    for path in (run / "result.json" for run in _runs(config)):
        if not path.exists():
            continue
        try:
            if json.loads(path.read_bytes())["format"] > FORMAT:
                raise ProfileError(f"{shown(path)}: is of a newer format. Upgrade loader-autotune.")
            outcome = _load(_Result, path.read_bytes()).outcome
        except (ValueError, KeyError, TypeError):
            raise ProfileError(f"{shown(path)}: is damaged. Run autotune search again.") from None
        searched_on = outcome.profile.machine
        if searched_on == detect(searched_on.ranks_per_node):
            return outcome
        newest = newest or outcome
    if newest is None:
        raise ProfileError(f"There are no records of a finished search here. Run: autotune search {config.shown}")
    return newest
