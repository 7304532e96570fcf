"""Choose which boosts to try on the best plain settings, and with how many workers."""

import functools
import math
from collections.abc import Iterator, Mapping

from autotune.config.knobs import BOOSTS
from autotune.config.settings import Settings, with_knobs
from autotune.measure.evidence import Candidate
from autotune.measure.records import Measurement, Request
from autotune.search.cost_model import EQUAL
from autotune.search.decision import Decision
from autotune.search.ranking import Ranking

# Set with the benchmark's workloads.
_ROOM = 0.08  # of the time: what the loop must lose to loading, and what boosts must be able to save
_STARVED = 0.1  # of the time
_WAITING = 0.8  # of a load, from which threads are tried
_MORE_WORKERS = 1.5
_MOST_THREADS = 64
_CROWD = 4  # workers for each core, beyond which threads would spare much memory
_SEPARATE = ("indexing", "fetch_threads")  # each has a trial of its own; the rest go together

Allowed = Mapping[str, tuple[int, ...] | None]  # boosts, with the values that the config lists for them


class BoostPlan:
    """`ranking` has the boosted records too. The model is that of `plain`, which they do not disturb."""

    def __init__(self, plain: Decision, ranking: Ranking, allowed: Allowed) -> None:
        assert plain.settings
        self._plain, self._ranking, self._evidence, self._allowed = plain, ranking, ranking.evidence, allowed
        runs = sorted(plain.runs(plain.settings), key=lambda run: run.samples_per_sec)
        self.rival, self.rival_run = plain.settings, runs[len(runs) // 2]
        self._probe = self._evidence.probe(self.rival.batch_size)
        self._costs = plain.ranking.model.costs(self.rival.batch_size)

    @functools.cached_property
    def faults(self) -> dict[Settings, str]:
        """The boosted settings that failed, or whose batches differed, with the reason."""
        records = (record for record in self._evidence.records if record.settings.boosts)
        reasons = ((r.settings, r.failure.message if r.failure else r.check and r.check.problem) for r in records)
        return {settings: reason for settings, reason in reasons if reason}

    @functools.cached_property
    def leader(self) -> Candidate | None:
        """The best boosted settings that may still win."""
        boosted = (each for each in self._ranking.eligible if each.settings.boosts and each.settings not in self.faults)
        return max(boosted, key=lambda candidate: candidate.score, default=None)

    def _has_room(self, found: Measurement) -> bool:
        return self._probe is not None and found.samples_per_sec < (1 - _ROOM) * self._probe.samples_per_sec

    def _is_starved(self, found: Measurement) -> bool:
        return self._has_room(found) and self._evidence.starved(found) > _STARVED

    @property
    def _could_save(self) -> bool:
        """Boosts save CPU time. They do nothing for a loop that waits for storage, or for its workers to start."""
        evidence, costs, found = self._evidence, self._costs, self.rival_run
        side_by_side = min(self.rival.num_workers, evidence.cores if evidence.cores_full(found) else math.inf)
        saved = costs.worker_cpu / max(1, side_by_side) + costs.handover * (not self._is_starved(found))
        return self._has_room(found) and saved > _ROOM * evidence.workload.world * costs.samples / found.samples_per_sec

    @property
    def threads_would_pay(self) -> bool:
        """Loading mostly waits, and that takes a crowd of workers, or more of them than are allowed."""
        workers, costs = self.rival.num_workers, self._costs
        can_take = "fetch_threads" in self._evidence.workload.boosts and (self.rival.batch_size or 1) > 1
        waits = costs.blocked > _WAITING * costs.load and math.isinf(self._plain.ranking.model.storage_rate)
        is_dear = workers > _CROWD * self._evidence.cores or self._is_starved(self.rival_run)
        return can_take and waits and workers > 0 and is_dear

    def _on(self, *names: str) -> dict[str, str | None]:
        return {name: BOOSTS[name].on for name in names if name in self._allowed}

    def untried(self) -> Settings | None:
        for settings in self._wishes():
            is_new = settings.boosts and not self._evidence.asked(Request("trial", settings))
            if is_new and self._ranking.constraints.allows(settings):
                return settings
        return None

    def _wishes(self) -> Iterator[Settings]:
        plain, together = self.rival, self._on(*(name for name in BOOSTS if name not in _SEPARATE))
        if "fetch_threads" in self._allowed and self.threads_would_pay:
            yield from self._growing(self._with_threads(with_knobs(plain, **together)))
        if not self._could_save:
            return
        if (indexing := self._on("indexing")) and 0 in self._evidence.space.options["num_workers"]:
            yield with_knobs(plain, num_workers=0, **indexing)
            if self.leader and not self._has_room(self.leader.last):
                return
        # Workers that lost to none for the cost of their hand-overs may win now.
        best = self._plain.ranking.best(lambda each: each.num_workers > 0 and each.batch_size == plain.batch_size)
        if start := plain if plain.num_workers else best and best.settings:
            yield from self._growing(with_knobs(self._lean(start), **together | indexing))

    def _lean(self, settings: Settings) -> Settings:
        """Without the workers and threads that a baseline has in excess, or that only made up for slow hand-overs."""
        space, costs = self._evidence.space, self._costs
        filling = round(self._evidence.cores * (1 + costs.blocked / max(costs.worker_cpu, 1e-9)))
        workers = space.nearest("num_workers", max(1, min(settings.num_workers, filling))) or settings.num_workers
        threads = space.nearest("worker_threads", 1) if settings == self._evidence.baseline else settings.worker_threads
        lean = with_knobs(settings, num_workers=workers, worker_threads=threads)
        return lean if self._ranking.constraints.allows(lean) else settings

    def _growing(self, settings: Settings) -> Iterator[Settings]:
        """`settings`, and then more workers for as long as that gains and the loop waits beside idle cores."""
        evidence, score = self._evidence, 0.0
        yield settings
        while (tried := evidence.candidates.get(settings)) and tried.score > score * (1 + EQUAL):
            if evidence.cores_full(tried.last) or not self._is_starved(tried.last):
                return
            more = max(settings.num_workers + 1, _MORE_WORKERS * settings.num_workers)
            settings, score = with_knobs(settings, num_workers=evidence.space.nearest("num_workers", more)), tried.score
            yield settings

    def _with_threads(self, settings: Settings) -> Settings:
        costs, size = self._costs, settings.batch_size or 1
        threads = min(self._allowed["fetch_threads"] or [min(size, _MOST_THREADS)], key=lambda each: abs(each - size))
        load = costs.worker_cpu + costs.blocked * math.ceil(size / threads) / size
        period = max(self._probe.step_seconds if self._probe else 0, costs.worker_cpu / self._evidence.cores)
        workers = self._evidence.space.nearest("num_workers", math.ceil(_MORE_WORKERS * load / period))
        return with_knobs(settings, num_workers=workers, fetch_threads=threads)
