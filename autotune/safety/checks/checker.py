"""Run the checks that a request calls for on one loader, and combine their results."""

import dataclasses
import io
from collections.abc import Callable
from typing import Any

from autotune.config.settings import Settings
from autotune.loading.engines import engine_for
from autotune.loading.fingerprints import fingerprint, loading_parts, uncompared
from autotune.loading.objects import walk_objects
from autotune.measure.cache_costs import CacheJob, store_size
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import CacheCosts, Constraint, DataCheck, SampleCosts, checked_workers
from autotune.safety.changes import against_persistence
from autotune.safety.checks.batches import UNEVEN, SizeJob, check_boosts
from autotune.safety.checks.maps import check_epochs, check_map
from autotune.safety.checks.randomness import RandomnessCheck
from autotune.safety.checks.reading import MAP_SECONDS, DatasetReader
from autotune.safety.checks.repeats import Refusal, ReloadJob, check_repeats
from autotune.safety.checks.samplers import check_sampler
from autotune.safety.checks.streams import StreamCheck, fixed_parts
from autotune.safety.checks.workers import HasEffect, JobFailed, JobWorkers
from autotune.safety.effects import held_channel
from autotune.safety.policy import MORE_WORKERS, NO_WORKERS
from autotune.safety.rules import WorkerRules
from autotune.safety.seeding import NO_BASE_SEEDS, SeededIndices, reseeding_for
from autotune.safety.sharing import names_read_by_script

_FEW_SAMPLES = 4  # in the batch that is loaded again
_LONGEST_STREAM = 20.0  # seconds for one process
_IN_A_WORKER = Constraint(NO_WORKERS, "Without workers the dataset fails, or torch would skip its worker_init_fn.")
_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
_HIDDEN_RACE = Constraint(
    MORE_WORKERS,
    "Workers would share a file that the dataset has open, and its random samples cannot be compared. Open it in each "
    "worker, on first use.",
)
_SHARED_SEEDS = Constraint(
    MORE_WORKERS, "More workers could get another rank's seeds, and the stream breaks if they are reseeded."
)


class DataChecker:
    """Checks one loader's data.

    `indices(count)` gives indices of a map dataset. A stream is read whole if that takes under `longest` seconds.
    """

    def __init__(
        self,
        loader: Callable[[], Any],
        heartbeat: Heartbeat,
        indices: Callable[[int], list[Any]],
        baseline: Settings,
        longest: float = _LONGEST_STREAM,
    ) -> None:
        self.reader = reader = DatasetReader(loader, heartbeat, indices)
        self._baseline, self.is_stream = baseline, reader.is_stream
        self.files: set[str] = set()  # that loading has read by its first sample, once `effects` has run
        self._randomness = RandomnessCheck(reader, baseline)
        self._check_stream = StreamCheck(reader, self._randomness, longest)

    def inspect(self, *, is_profiled: bool = False) -> SampleCosts:
        """Return what reading a sample costs, and with `is_profiled` also where that time goes."""
        self.reader.is_profiled = is_profiled
        return self.reader.sample_costs()

    def effects(self) -> Constraint | None:
        """Read a few samples in a worker that can have no effects. Returns a constraint if they would have had any."""
        reader, loader = self.reader, self.reader.loader
        if channel := held_channel(loading_parts(loader), is_stream=self.is_stream):
            return Refusal.of_effect(channel).constraint
        job = reader.job(None if self.is_stream else reader.indices(1)[:1], 0, max_samples=1, min_samples=1)
        try:
            with JobWorkers(loader, reader.heartbeat, int(reader.has_init), job, is_guarded=True) as workers:
                workers.results()
                self.files = workers.files
        except HasEffect as effect:
            return Refusal.of_effect(str(effect)).constraint
        except JobFailed:
            pass  # the other checks say why
        return None

    def gather(self, *, trains: bool) -> DataCheck:
        """Gather the evidence that a real run would, before it gave the loader's workers other settings."""
        reader, loader = self.reader, self.reader.loader
        constraints = [against_persistence(path)] if (path := uncompared(fingerprint(loader))) else []
        if self.is_stream or held_channel(loading_parts(loader), is_stream=False):
            return DataCheck(constraints=(*constraints, *filter(None, [self.effects()])))
        constraints += filter(None, [check_sampler(loader, reader.heartbeat).constraint])
        own_workers, parts = self._baseline.num_workers or reader.reference_workers, loading_parts(loader)
        rules = WorkerRules(script_reads=frozenset() if self._baseline.num_workers else names_read_by_script(parts))
        indices, is_batched = reader.reference.indices or [], loader.batch_sampler is not None
        seeded = SeededIndices(indices[:_FEW_SAMPLES] if is_batched else indices[0], NO_BASE_SEEDS)
        job = ReloadJob(seeded, loader.collate_fn, is_batched, rules, not self._baseline.num_workers)
        try:
            check_repeats(loader, job, reader.heartbeat, own_workers, trains=trains)
        except Refusal as refusal:
            constraints.append(refusal.constraint)
        except JobFailed:
            pass  # the collate function may need a whole batch, which training itself will check
        return DataCheck(constraints=tuple(constraints))

    def failing_sample(self, indices: list[Any]) -> JobFailed | None:
        """Return the error of the first of these samples that also fails when it is read alone, or None."""
        try:
            self.reader.read_alone(self.reader.job(indices, 0, max_samples=len(indices), min_samples=len(indices)), 1)
        except JobFailed as error:
            return error if error.indices else None
        return None

    def check(self, settings: Settings) -> DataCheck:
        """Check that workers with these settings give the right samples, and do not repeat random numbers."""
        check = self._check(settings)
        if check.problem and self.reader.forget_if_outdated():
            check = self._check(settings)
        constraints = list(check.constraints)
        if self.reader.reference_workers:
            constraints.append(_IN_A_WORKER)
        if self._could_hide_a_race():
            constraints.append(_HIDDEN_RACE)
        return dataclasses.replace(check, constraints=tuple(constraints))

    def check_sizes(self) -> DataCheck:
        """Check whether a larger batch size could meet a batch that is much larger still."""
        reader = self.reader
        job = SizeJob(reader.reference.indices, reader.loader.collate_fn)
        (varies,) = reader.in_workers(reader.reference_workers, job)
        return DataCheck(constraints=(UNEVEN,) if varies else ())

    def cache_costs(self) -> tuple[CacheCosts, ...]:
        """Learn what each scope of the cache would save, in a worker with a store of its own."""
        reader = self.reader
        job = CacheJob(reader.reference.indices or [], reader.loader.batch_sampler is not None, store_size())
        costs: tuple[CacheCosts, ...] = reader.in_workers(1, job)[0]
        return costs

    def check_epochs(self) -> DataCheck:
        return check_epochs(self.reader)

    def check_boosts(self, settings: Settings) -> DataCheck:
        return check_boosts(self.reader, settings)

    def _check(self, settings: Settings) -> DataCheck:
        """Check that these workers deliver the right samples, and do not repeat random numbers."""
        reader, indices = self.reader, self.reader.reference.indices
        workers = checked_workers(settings, self.is_stream)
        try:
            check = self._check_stream(settings) if indices is None else check_map(reader, indices, workers)
            has_draws = not check.problem and engine_for(reader.loader).has_processes
            return self._with_randomness(check, settings) if has_draws else check
        except JobFailed as error:
            reader.in_workers(1, reader.job(indices, MAP_SECONDS))  # raises if one worker fails too
            return DataCheck(
                f"With {workers} workers the dataset raises {str(error).splitlines()[-1][:200]}; with one it "
                "does not. Open files and connections in each worker, and let a worker go without a shard.",
                None if indices is None else workers,
            )

    def _with_randomness(self, check: DataCheck, settings: Settings) -> DataCheck:
        """Add what repeated random numbers call for: reseeding, or a constraint if reseeding does not help."""
        repeats, reseed = self._randomness.unrepaired.constraints, self._randomness.is_mended
        constraints = () if reseed else repeats
        # A stream may shard by a shuffle that its workers share, which reseeding would tear apart.
        reseeding = reseeding_for(self.reader.loader, self._baseline, repeats=reseed)
        if reseeding and self.is_stream and self._check_stream(settings, reseeding).problem:
            constraints, reseed = repeats if reseed else (*repeats, _SHARED_SEEDS), False
        checked = (*check.checked, "random draws")
        return dataclasses.replace(
            check, checked=checked, constraints=(*check.constraints, *constraints), reseed=reseed
        )

    def _could_hide_a_race(self) -> bool:
        """Whether workers would share an open file's offset while the samples are too random to show the damage."""
        reference, dataset = self.reader.reference, self.reader.loader.dataset
        held = (value for _, value in walk_objects(dataset, code=True) if issubclass(type(value), _FILES))
        if not any(not file.closed and file.readable() and file.seekable() for file in held):
            return False
        if self.is_stream:
            return any(
                set(sample) - fixed_parts(reference.first, reference.second) for sample in reference.first.samples[:1]
            )
        return reference.may_be_random


def merge_checks(checks: list[DataCheck]) -> DataCheck:
    """Return the worst of several loaders' or ranks' checks, with the constraints of all."""
    worst = min(checks, key=lambda check: (check.problem is None, check.shards or 2**31, not check.unchecked))
    constraints = tuple(dict.fromkeys(each for check in checks for each in check.constraints))
    return dataclasses.replace(worst, constraints=constraints, reseed=any(check.reseed for check in checks))
