"""Run the checks that a request calls for on one loader, and make one answer of them."""

import dataclasses
import io
from collections.abc import Callable
from typing import Any

from autotune.config.settings import Settings
from autotune.loading.hooks import engine_for
from autotune.loading.objects import walk_objects
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import DataCheck, SampleCosts, checked_workers
from autotune.safety.checks.batches import UNEVEN, SizeJob, check_boosts
from autotune.safety.checks.maps import check_epochs, check_map
from autotune.safety.checks.randomness import RandomnessCheck
from autotune.safety.checks.reading import MAP_SECONDS, DatasetReader
from autotune.safety.checks.streams import StreamCheck, fixed_parts
from autotune.safety.checks.workers import JobFailed
from autotune.safety.holds import MORE_WORKERS, NO_WORKERS, Hold
from autotune.safety.seeding import reseeding_for

_LONGEST_STREAM = 20.0  # seconds for one process
_IN_A_WORKER = Hold(NO_WORKERS, "Without workers the dataset fails, or torch would skip its worker_init_fn.")
_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
_HIDDEN_RACE = Hold(
    MORE_WORKERS,
    "Workers would share a file that the dataset has open, and its random samples cannot be compared. Open it in each "
    "worker, on first use.",
)
_SHARED_SEEDS = Hold(
    MORE_WORKERS, "More workers could get another rank's seeds, and the stream breaks if they are reseeded."
)


class DataChecker:
    """`keys(count)` gives keys of a map dataset. A stream is read whole if that takes under `longest` seconds."""

    def __init__(
        self,
        loader: Callable[[], Any],
        workspace: Heartbeat,
        keys: Callable[[int], list[Any]],
        baseline: Settings,
        longest: float = _LONGEST_STREAM,
    ) -> None:
        self.reference = reference = DatasetReader(loader, workspace, keys)
        self._baseline, self.is_stream = baseline, reference.is_stream
        self._draws = RandomnessCheck(reference, baseline)
        self._check_stream = StreamCheck(reference, self._draws, longest)

    def inspect(self, *, is_profiled: bool = False) -> SampleCosts:
        self.reference.is_profiled = is_profiled
        return self.reference.reading()

    def failing_sample(self, keys: list[Any]) -> JobFailed | None:
        """The error of the first of these samples that also fails when it is read alone."""
        try:
            self.reference.read_alone(self.reference.job(keys, 0, most=len(keys), least=len(keys)), 1)
        except JobFailed as error:
            return error if error.keys else None
        return None

    def check(self, settings: Settings) -> DataCheck:
        found = self._check(settings)
        if found.problem and self.reference.forget_if_outdated():
            found = self._check(settings)
        holds = [_IN_A_WORKER] * self.reference.alone + [_HIDDEN_RACE] * self._could_hide_a_race()
        return dataclasses.replace(found, holds=(*found.holds, *holds))

    def check_sizes(self) -> DataCheck:
        reference = self.reference
        job = SizeJob(reference.passes.keys, reference.loader.collate_fn)
        (varies,) = reference.in_workers(reference.alone, job)
        return DataCheck(holds=(UNEVEN,) * varies)

    def check_epochs(self) -> DataCheck:
        return check_epochs(self.reference)

    def check_boosts(self, settings: Settings) -> DataCheck:
        return check_boosts(self.reference, settings)

    def _check(self, settings: Settings) -> DataCheck:
        reference, keys = self.reference, self.reference.passes.keys
        workers = checked_workers(settings, self.is_stream)
        try:
            found = self._check_stream(settings) if keys is None else check_map(reference, keys, workers)
            has_draws = not found.problem and engine_for(reference.loader).has_processes
            return self._with_draws(found, settings) if has_draws else found
        except JobFailed as error:
            reference.in_workers(1, reference.job(keys, MAP_SECONDS))  # raises if one worker fails too
            return DataCheck(
                f"With {workers} workers the dataset raises {str(error).splitlines()[-1][:200]}; with one it "
                "does not. Open files and connections in each worker, and let a worker go without a shard.",
                None if keys is None else workers,
            )

    def _with_draws(self, found: DataCheck, settings: Settings) -> DataCheck:
        """Add what random numbers call for: nothing, reseeding, or a hold where reseeding does not help."""
        repeats, reseed = self._draws.unrepaired.holds, self._draws.is_mended
        holds = () if reseed else repeats
        # A stream may shard by a shuffle that its workers share, which reseeding would tear apart.
        repair = reseeding_for(self.reference.loader, self._baseline, repeats=reseed)
        if repair and self.is_stream and self._check_stream(settings, repair).problem:
            holds, reseed = repeats if reseed else (*repeats, _SHARED_SEEDS), False
        checked = (*found.checked, "random draws")
        return dataclasses.replace(found, checked=checked, holds=(*found.holds, *holds), reseed=reseed)

    def _could_hide_a_race(self) -> bool:
        """Workers would share an open file's offset, and the samples are too random to show what that does."""
        passes, dataset = self.reference.passes, self.reference.loader.dataset
        held = (value for _, value in walk_objects(dataset, code=True) if issubclass(type(value), _FILES))
        if not any(not file.closed and file.readable() and file.seekable() for file in held):
            return False
        if self.is_stream:
            return any(set(sample) - fixed_parts(passes.first, passes.second) for sample in passes.first.samples[:1])
        return passes.may_be_random
