"""A search's folder under `.autotune/`: its journal of records, its log and its result."""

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
from typing import Any, TypeVar

import psutil
import pydantic

from autotune.config import references
from autotune.config.errors import ProfileError
from autotune.config.files import write_atomically
from autotune.config.run_folders import create_run_folder, new_run_path, run_folders
from autotune.config.train_config import Config, display_path
from autotune.config.values import Invalid
from autotune.measure.evidence import BOOST_CONFIRM, BOOSTED, CONFIRM, REMATCH
from autotune.measure.records import Record, Workload
from autotune.profiles.machine import Machine, detect
from autotune.report.history import HISTORY_FILE, HISTORY_FORMAT, RunHistory
from autotune.report.outcome import Outcome

FORMAT = 1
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
        self.path = new_run_path(config)
        self.log, self._journal = self.path / "output.log", self.path / "trials.jsonl"
        with self._writing():
            create_run_folder(self.path)
            self.log.touch()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ProfileError(
                f"{display_path(self.path.parent.parent)}: cannot be written: {error.strerror}."
            ) from None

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
        for run in run_folders(self._config):
            with contextlib.suppress(OSError, ValueError):
                first, *lines = (run / "trials.jsonl").read_bytes().split(b"\n")
                header = _load(_Header, first)
                if header.format != FORMAT or header.key != key or _still_running(header.owner):
                    continue
                if (run / "ended").exists():
                    return []
                records = [_load(Record, line) for line in lines[:-1]]  # the last may be torn
                # Pairs must be measured back to back, and the user may have changed what failed or was checked.
                today = itertools.takewhile(lambda r: r.request.kind != "specimens" and not r.combination, records)
                return [r for r in today if r.measurement and r.request.purpose not in _NOT_RESUMED]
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


def _stored(kind: type[_Stored], path: Path, known_format: int) -> _Stored:
    try:
        if json.loads(path.read_bytes())["format"] > known_format:
            raise ProfileError(f"{display_path(path)}: is of a newer format. Upgrade loader-autotune.")
        return _load(kind, path.read_bytes())
    except (ValueError, KeyError, TypeError):
        raise ProfileError(f"{display_path(path)}: is damaged. Run autotune search again.") from None


def _results(config: Config) -> Iterator[tuple[Outcome | RunHistory, Machine]]:
    for run in run_folders(config):
        if (path := run / "result.json").exists():
            outcome = _stored(_Result, path, FORMAT).outcome
            yield outcome, outcome.profile.machine
        elif (path := run / HISTORY_FILE).exists():
            followed = _stored(RunHistory, path, HISTORY_FORMAT)
            yield followed, followed.machine


def latest_result(config: Config) -> Outcome | RunHistory:
    """The last finished search, live run or watched run: on this kind of machine, if it has one."""
    newest = None
    for result, machine in _results(config):
        if machine == detect(machine.ranks_per_node):
            return result
        newest = newest or result
    if newest is None:
        raise ProfileError(f"There are no records of a finished search here. Run: autotune search {config.shown}")
    return newest
