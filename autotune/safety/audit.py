"""Go on checking a real run's batches for as long as its loader is not on the script's own settings."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

from autotune.loading.attribute_watch import AttributeWatch
from autotune.loading.fingerprints import file_stamps, is_shared_memory, loading_parts
from autotune.loading.signal_handlers import is_from_signal_handler
from autotune.measure.failures import failure_from
from autotune.measure.heartbeat import Deadline
from autotune.safety.checks.repeats import (
    Refusal,
    reloaded_by,
    require_equal,
    start_reload,
)
from autotune.safety.checks.workers import JobWorkers
from autotune.safety.comparison import BatchSummary
from autotune.safety.run_evidence import RunEvidence
from autotune.safety.seeding import SeededIndices, derive_seeds

_log = logging.getLogger("autotune")

# An audit is followed by a pause of this many times its cost. Half will do at an epoch's start under added persistence.
_AUDIT_PAUSE = 150
_FIRST_AUDIT_SECONDS = 2.0


@dataclasses.dataclass
class _PendingAudit:
    workers: JobWorkers
    expected: BatchSummary
    # What the script can still change under the worker, as it was at the start.
    files: dict[str, object]
    shared: AttributeWatch
    cost: float = 0.0  # seconds of the training process so far

    @property
    def is_outdated(self) -> bool:
        return self.files != file_stamps(self.files) or bool(self.shared.changes())


class Auditor:
    """Now and then has a fresh worker load a batch that the loop got, while training goes on, and compares the two."""

    def __init__(self, evidence: RunEvidence, own_workers: int) -> None:
        self._evidence, self._own_workers = evidence, own_workers
        self._pending: _PendingAudit | None = None
        self._ended_at, self._pause, self._cost = math.inf, _FIRST_AUDIT_SECONDS, 0.0
        self.count = 0
        self.spawn_seconds = 0.0  # that a fresh worker takes to start, which is the least that an audit costs

    def is_due(self, *, is_urgent: bool) -> bool:
        """Whether to audit the batch at hand."""
        now = time.perf_counter()
        self._ended_at = min(self._ended_at, now)
        pause = max(self._pause, _AUDIT_PAUSE * self.spawn_seconds)
        is_time = now - self._ended_at > (pause / 2 if is_urgent else pause)
        return (
            is_time and not self._pending and self._evidence.may_read_again and self._evidence.budget.allows(self._cost)
        )

    def hurry(self) -> None:
        """Audit the next batch."""
        self._ended_at = -math.inf

    def postpone(self) -> None:
        self._ended_at = time.perf_counter()

    def begin(self, loader: Any, seeded: SeededIndices, batch: Any, timeout: float) -> None:
        """Start the audit of a batch, before the loop can change it."""
        evidence, spent = self._evidence, self._evidence.seconds
        if not (evidence.trains or evidence.rules.allows_effects):  # unless vouched for, any seed must give this batch
            seeded = seeded._replace(seeds=derive_seeds(seeded.seeds, "other"))
        self.postpone()
        with evidence.checking(), self._inconclusive_on_error():
            job = evidence.reload_job(loader, seeded, warms_up=bool(self.count % 2))
            expected, files = BatchSummary(batch), file_stamps(evidence.files)
            shared = AttributeWatch(loading_parts(loader), lambda holder, name, value: is_shared_memory(value))
            with evidence.without_handles():
                workers = start_reload(loader, job, Deadline(timeout), self._own_workers, like_own=False)
            self._pending = _PendingAudit(workers, expected, files, shared)
        self._pause = max(self._pause, _AUDIT_PAUSE * (evidence.seconds - spent))  # in case it is not finished
        if self._pending:
            self._pending.cost = evidence.seconds - spent

    def poll(self, loader: Any, workers: int, *, waits: bool = False) -> None:
        """Finish the audit that is under way, once its worker has answered. A mismatch becomes a refusal."""
        if not (pending := self._pending):
            return
        with self._inconclusive_on_error():
            if not (waits or pending.workers.is_done()):
                return
        evidence, spent, loading = self._evidence, self._evidence.seconds, 0.0
        with evidence.checking(), self._inconclusive_on_error(), contextlib.closing(self):
            if self._pending:
                reloaded = reloaded_by(pending.workers)
                loading = reloaded.seconds / max(1, workers)
                if not pending.is_outdated:
                    require_equal(loader, pending.expected, reloaded)
        self._cost = pending.cost + evidence.seconds - spent + loading
        self._pause, self.count = _AUDIT_PAUSE * self._cost, self.count + 1
        self.postpone()

    @contextlib.contextmanager
    def _inconclusive_on_error(self) -> Iterator[None]:
        """Give the audit up if the block fails, as when storage does. That says nothing about the batches."""
        try:
            yield
        except Exception as error:
            if isinstance(error, Refusal) or is_from_signal_handler(error):
                raise
            _log.info("An audit has failed: %s", failure_from(error, "load").message)
            self.close()

    def close(self) -> None:
        """End the audit that is under way, without a result."""
        pending, self._pending = self._pending, None
        if pending:
            pending.workers.close()
