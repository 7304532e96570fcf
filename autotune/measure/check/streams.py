"""Read a stream in workers, whole if there is time, and have that compared with what one process reads."""

import dataclasses

from autotune.engines.kinds import engine_for
from autotune.measure.batches import length_of
from autotune.measure.check import tallies
from autotune.measure.check.draws import DrawCheck
from autotune.measure.check.reading import Read, ReadJob
from autotune.measure.check.reference import Passes, Reference
from autotune.measure.repairs.reseeding import Reseeding
from autotune.records import DataCheck
from autotune.settings import Settings

_MOST_SAMPLES = 200_000


class StreamCheck:
    """The stream is read whole if one process needs under `longest` seconds for that."""

    def __init__(self, reference: Reference, draws: DrawCheck, longest: float) -> None:
        self._reference, self._draws, self._longest = reference, draws, longest
        self._is_too_long = False

    def __call__(self, settings: Settings, repair: Reseeding | None = None) -> DataCheck:
        reference, workers = self._reference, settings.num_workers
        job, was_whole = self._job(workers), reference.passes.first.complete

        def read(same_seed: bool = False) -> list[Read]:
            seconds = 1.0 if same_seed and not reference.passes.first.complete else job.seconds
            again = dataclasses.replace(job, same_seed=same_seed, seconds=seconds)
            return reference.in_workers(workers, again, 3, repair)

        reads = read()
        if not was_whole and all(each.complete for each in reads):
            self._read_whole()  # the workers reached the end, so one process can too
        (_, first, second), loader = reference.passes, reference.loader
        self._is_too_long |= not first.complete and workers > 1
        return tallies.compare(
            first,
            second,
            reads,
            finite=first.complete or length_of(loader.dataset) is not None,
            dropped_below=settings.batch_size if loader.drop_last else None,
            draw_alike=engine_for(loader).has_processes and self._draws.unrepaired.iterators_alike,
            again=read,
        )

    def _job(self, workers: int) -> ReadJob:
        reference, first = self._reference, self._reference.passes.first
        if first.complete:
            return reference.job(None, 2 * first.seconds + 1, most=2 * len(first.samples) + 2, race=True)
        projected = (length_of(reference.loader.dataset) or 0) * first.seconds / max(1, len(first.samples))
        may_end = not self._is_too_long and projected < self._longest and workers > 1
        seconds = max(1.0, may_end * self._longest / workers)
        return reference.job(None, seconds, most=_MOST_SAMPLES // workers, race=True)

    def _read_whole(self) -> None:
        reference, start = self._reference, self._reference.passes.second
        job = reference.job(None, 1.5 * self._longest, most=_MOST_SAMPLES + 1)
        first = reference.read_alone(job, 1)
        second = reference.read_alone(job, 2) if _is_random(first, start) else first
        reference.passes = Passes(None, first, dataclasses.replace(second, kept=start.kept))


def _is_random(whole: Read, start: Read) -> bool:
    """Whether the start of another pass has samples that a whole one had not. If not, a second would show nothing."""
    known = {tuple(sample.items()) for sample in whole.samples}
    return any(tuple(sample.items()) not in known for sample in start.samples)
