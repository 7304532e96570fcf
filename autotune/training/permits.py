"""Ask the safety policy which settings a feed may have, and gather the evidence that they need when they are wanted."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from autotune.config.settings import Settings, of_workers, queued_batches, with_exact_boosts, with_knobs
from autotune.loading.boosts.shortage import repaired_shortage
from autotune.loading.fingerprints import object_bytes
from autotune.measure.evidence import Evidence, build_space
from autotune.measure.records import Constraint, Record, Request, Workload
from autotune.measure.usage import resources
from autotune.safety.policy import OTHER_COUNTS, PERSISTENCE, PINNING, RESTARTS, SafetyPolicy, at_least
from autotune.training.feed import LiveFeed

_BACK_OFF = 2 / 3  # of a worker count that failed, which may still be tried
_STREAM_ORDER = Constraint(
    OTHER_COUNTS, "Other workers would give its stream in another order. 'autotune search' tunes those."
)
_REBUILT = Constraint(PERSISTENCE, "The script builds its loader anew for each epoch.")


class Permits:
    """Decides which changes one loader of a real run may have.

    `candidates` are the values on offer for the knobs, and `listed` the knobs for which the user has given them.
    """

    def __init__(
        self,
        feed: LiveFeed,
        workload: Workload,
        candidates: Mapping[str, tuple[Any, ...] | None],
        listed: tuple[str, ...],
    ) -> None:
        self._feed, self._workload = feed, workload
        self._space = dataclasses.replace(build_space(candidates, workload), listed=listed)
        self._constraints = [_STREAM_ORDER] if workload.stream else []
        if feed.baseline.persistent_workers:
            self._constraints.append(Constraint(RESTARTS, "Its persistent workers may hold state between epochs."))
        self.reasons: dict[str, str] = {}  # what has held the loader back
        self.is_waiting = False  # the last settings that were asked for need evidence, which a later batch may give

    @property
    def usable_boosts(self) -> tuple[str, ...]:
        """The boosts that the loader can take, and that have not failed on it."""
        return self._workload.boosts

    def evidence(self, *measured: Record) -> Evidence:
        """Return what is known of the loader, with the records of its latest measurement."""
        constraints = [*self._constraints, *self._feed.evidence.constraints]
        if self._feed.rebuilt:
            constraints.append(_REBUILT)
        if refusal := self._feed.pinning.refusal:
            constraints.append(Constraint(PINNING, refusal))
        stated = Record(Request("check", self._feed.baseline), constraints=tuple(constraints))
        workload = dataclasses.replace(self._workload, shortage=repaired_shortage())
        return Evidence(workload, self._space, (stated, *measured))

    def permit(self, wanted: Settings, current: Settings, *measured: Record) -> Settings | None:
        """Return the safe settings that are closest to `wanted`, or None if those are the `current` ones.

        Evidence can be gathered only while the feed has a `reader`.
        """
        feed, usable = self._feed, self.usable_boosts
        if feed.has_failed or feed.loader is None:
            return None
        wanted = with_knobs(wanted, **{name: None for name, _ in wanted.boosts if name not in usable})
        is_wider = wanted.num_workers > current.num_workers or queued_batches(wanted) > queued_batches(current)
        if measured and is_wider and not feed.stop_reason:
            self._workload = dataclasses.replace(
                self._workload,
                resources=resources(self._workload.resources.ranks),
                object_bytes=self._workload.object_bytes or object_bytes(feed.loader.dataset),
            )
        settings, self.is_waiting = self._nearest(wanted, current, measured), False
        if not feed.is_own(settings) and of_workers(settings) != of_workers(current):
            if not feed.evidence.is_gathered and feed.reader is not None and feed.can_start_workers():
                feed.reader.gather(settings)
            if feed.evidence.is_gathered and queued_batches(settings) > queued_batches(feed.baseline):
                feed.evidence.check_sampler(feed.loader, feed.hang_timeout())
            settings = self._nearest(wanted, current, measured, may_change=feed.evidence.is_gathered)
            self.is_waiting = not (feed.evidence.is_gathered or feed.stop_reason)
        return None if settings == current else settings

    def _nearest(
        self, wanted: Settings, current: Settings, measured: tuple[Record, ...], *, may_change: bool = True
    ) -> Settings:
        """Return the allowed settings nearest to `wanted`, and note the reason if they fall short of it."""
        if self._feed.stop_reason or not may_change:
            same = with_knobs(current, intra_op_threads=wanted.intra_op_threads)
            is_about_boosts = wanted.boosts or of_workers(wanted) == of_workers(current)
            return with_exact_boosts(same, wanted.boosts if is_about_boosts else current.boosts)
        policy = SafetyPolicy(self.evidence(*measured))
        settings = policy.nearest_allowed(wanted, current)
        # Persistence is only added on the way, so its refusal is not what holds the loader back.
        refusal = policy.refusal(with_knobs(wanted, persistent_workers=current.persistent_workers))
        if refusal and settings != wanted:
            self.reasons["memory" if refusal.is_memory else refusal.against] = refusal.reason
        return settings

    def note_failure(self, failed: Settings, why: str, *, is_memory: bool) -> None:
        """Learn from settings whose workers failed: the next try has no boosts, or fewer workers."""
        if failed.boosts and not is_memory:
            self._workload = dataclasses.replace(self._workload, boosts=())
        else:
            count = max(int(_BACK_OFF * failed.num_workers), self._feed.baseline.num_workers)
            self._constraints.append(at_least(why, {"num_workers": count + 1}, is_memory=is_memory))
