"""Read the dataset with and without workers, and say whether the samples stay the same."""

import dataclasses
import functools
import io
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from autotune.engines.kinds import engine_for
from autotune.holds import MORE_WORKERS, NO_WORKERS, Hold, restarts
from autotune.measure import state
from autotune.measure.batches import length_of
from autotune.measure.check import streams
from autotune.measure.check.digests import Digest, named
from autotune.measure.check.draws import ACROSS_EPOCHS, ACROSS_WORKERS, DrawJob
from autotune.measure.check.reading import Read, ReadJob
from autotune.measure.check.sandbox import Job, JobFailed, started
from autotune.measure.check.sizes import UNEVEN, SizeJob
from autotune.measure.objects import walk
from autotune.measure.repairs.reseeding import Reseeding, held_generators, reseeding_for
from autotune.measure.workspace import Workspace
from autotune.records import DataCheck, Reading
from autotune.settings import Settings
from autotune.threads import own_init

_KEYS = 128
_SIDE_BY_SIDE = 2  # workers over a map dataset; more would show nothing new
_DRAWS = 10  # samples
_MAP_SECONDS = 0.2
_STREAM_SECONDS = 2.5
_LONGEST_STREAM = 20.0  # seconds for one process
_MOST_SAMPLES = 200_000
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


class Checker:
    """`keys(count)` gives keys of a map dataset. A stream is read whole if that takes under `longest` seconds."""

    def __init__(
        self,
        loader: Callable[[], Any],
        workspace: Workspace,
        keys: Callable[[int], list[Any]],
        baseline: Settings,
        longest: float = _LONGEST_STREAM,
    ) -> None:
        self._get_loader, self._workspace, self._keys = loader, workspace, keys
        self._baseline, self._longest = baseline, longest
        self.is_stream = isinstance(self._loader.dataset, IterableDataset)
        self._has_init = own_init(self._loader.worker_init_fn) is not None
        # torch skips the user's worker_init_fn without workers, so then one worker is the reference.
        self._alone = int(self._has_init)
        self._is_too_long = False

    @property
    def _loader(self) -> Any:
        return self._get_loader()

    def _in_workers(self, workers: int, job: Job, seed: int = 0, repair: Reseeding | None = None) -> list[Any]:
        with started(self._loader, self._workspace, workers, job, seed, repair) as results:
            return results()

    def _job(self, keys: list[Any] | None, seconds: float, **options: Any) -> ReadJob:
        return ReadJob(keys, seconds, self._loader.batch_sampler is not None, **options)

    def _read_alone(self, job: ReadJob, seed: int) -> Read:
        try:
            read: Read = self._in_workers(self._alone, job, seed)[0]
        except JobFailed:
            if self._alone:
                raise
            read = self._in_workers(1, job, seed)[0]
            self._alone = 1  # the dataset works only inside a worker
        return read

    @functools.cached_property
    def _reference(self) -> tuple[list[Any] | None, Read, Read]:
        """Two passes in separate processes. What differs between them is random."""
        self._state = state.fingerprint(self._loader)
        if self.is_stream:
            first = self._read_alone(self._job(None, _STREAM_SECONDS), 1)
            seconds = 2 * _STREAM_SECONDS if first.complete else 0.7
            return None, first, self._read_alone(self._job(None, seconds, profile=True), 2)
        keys = self._keys(_KEYS)
        first = self._read_alone(self._job(keys, _MAP_SECONDS, most=len(keys), least=3), 1)
        keys = keys[: len(first.samples)]
        # Backwards, so that a generator of the dataset's own shows as random.
        job = self._job(keys, 0, most=len(keys), least=len(keys), backwards=True, profile=True)
        return keys, first, self._read_alone(job, 2)

    def inspect(self) -> Reading:
        keys, first, second = self._reference
        count, again = max(1, first.timed), max(1, second.timed)
        return Reading(
            first.cpu / count,
            first.blocked / count,
            second.cpu / again,
            second.blocked / again,
            first.read_bytes / count,
            first.sample_bytes,
            second.functions,
            len(first.samples) if keys is None and first.complete else None,
            second.kept,
        )

    def failing_sample(self, keys: list[Any]) -> JobFailed | None:
        """The error of the first of these samples that also fails when it is read alone."""
        try:
            self._read_alone(self._job(keys, 0, most=len(keys), least=len(keys)), 1)
        except JobFailed as error:
            return error if error.keys else None
        return None

    def check(self, settings: Settings) -> DataCheck:
        found = self._check(settings)
        if found.problem and self._state != state.fingerprint(self._loader):  # the script has moved on since
            del self._reference
            found = self._check(settings)
        holds = [_IN_A_WORKER] * self._alone + [_HIDDEN_RACE] * self._could_hide_a_race()
        return dataclasses.replace(found, holds=(*found.holds, *holds))

    def _could_hide_a_race(self) -> bool:
        """Workers would share an open file's offset, and the samples are too random to show what that does."""
        keys, first, second = self._reference
        held = (value for _, value in walk(self._loader.dataset, code=True) if issubclass(type(value), _FILES))
        if not any(not file.closed and file.readable() and file.seekable() for file in held):
            return False
        if keys is None:
            return any(set(sample) - streams.fixed_parts(first, second) for sample in first.samples[:1])
        return first.samples != second.samples[::-1]

    def _check(self, settings: Settings) -> DataCheck:
        keys, _, _ = self._reference
        workers = settings.num_workers if keys is None else min(settings.num_workers, _SIDE_BY_SIDE)
        try:
            found = self._check_stream(settings) if keys is None else self._check_map(keys, workers)
            return found if found.problem else self._with_draws(found, settings)
        except JobFailed as error:
            self._in_workers(1, self._job(keys, _MAP_SECONDS))  # raises if one worker fails too
            return DataCheck(
                f"With {workers} workers the dataset raises {str(error).splitlines()[-1][:200]}; with one it "
                "does not. Open files and connections in each worker, and let a worker go without a shard.",
                None if keys is None else workers,
            )

    def _with_draws(self, found: DataCheck, settings: Settings) -> DataCheck:
        """Add whether random numbers repeat, and whether reseeding mends that and leaves the samples alone."""
        if not engine_for(self._loader).has_processes:
            return found
        holds, repeats = self._repeats[0], self._is_mended
        repair = reseeding_for(self._loader, self._baseline, repeats=repeats)
        if repair and self.is_stream and self._check_stream(settings, repair).problem:
            holds, repeats = holds if repeats else (*holds, _SHARED_SEEDS), False
        holds = (*found.holds, *(() if repeats else holds))
        return dataclasses.replace(found, checked=(*found.checked, "random draws"), holds=holds, reseed=repeats)

    @functools.cached_property
    def _repeats(self) -> tuple[tuple[Hold, ...], bool]:
        return self._draw(None)

    @functools.cached_property
    def _is_mended(self) -> bool:
        if not self._repeats[0]:
            return False
        left, _ = self._draw(reseeding_for(self._loader, self._baseline, repeats=True))
        # Where the baseline's workers restart, the repair leaves each epoch as like the last as it was.
        return not (ACROSS_WORKERS in left or (left and not restarts(self._baseline)))

    def _draw(self, repair: Reseeding | None) -> tuple[tuple[Hold, ...], bool]:
        """The ways in which draws repeat, and whether a stream's iterators make equal generators."""
        (keys, first, second), loader = self._reference, self._loader
        batched = loader.batch_sampler is not None
        collate = loader.collate_fn if batched and held_generators(loader.collate_fn) else None
        may_draw = keys is None or first.samples != second.samples[::-1] or collate or held_generators(loader.dataset)
        if not (may_draw or self._has_init):
            return (), False
        job = DrawJob(keys, _DRAWS * bool(may_draw), batched, collate)
        one, other = self._in_workers(2, job, 6, repair)
        holds = [ACROSS_WORKERS] * one.repeats(other)
        if (one.own or self._has_init) and one.repeats(self._in_workers(2, job, 7, repair)[0]):
            holds.append(ACROSS_EPOCHS)
        return tuple(holds), bool(one.local & other.local)

    def check_sizes(self) -> DataCheck:
        keys, _, _ = self._reference
        (varies,) = self._in_workers(self._alone, SizeJob(keys, self._loader.collate_fn))
        return DataCheck(holds=(UNEVEN,) * varies)

    def _check_map(self, keys: list[Any], workers: int) -> DataCheck:
        _, first, second = self._reference
        expected = dict(zip(first.positions, first.samples, strict=True))

        def differing(reads: list[Read], truth: dict[int, Digest]) -> set[str]:
            pairs = [(truth[at], got) for read in reads for at, got in zip(read.positions, read.samples, strict=True)]
            return {path for want, got in pairs for path in want | got if want.get(path) != got.get(path)}

        random_parts = differing([second], expected)
        job = self._job(keys, _MAP_SECONDS, race=True)
        wrong = differing(self._in_workers(workers, job, 3), expected) - random_parts
        if wrong:
            # Rare randomness, or a generator seeded for each worker, also shows in a worker on its own.
            job = self._job(keys, 2 * _MAP_SECONDS, least=len(keys))
            lone = [self._in_workers(1, dataclasses.replace(job, backwards=bool(seed % 2)), seed)[0] for seed in (4, 5)]
            random_parts |= differing(lone, dict(zip(lone[0].positions, lone[0].samples, strict=True)))
            if always := differing(lone, expected) - random_parts:
                return DataCheck(
                    f"In a worker, {named(always)} differs from the same sample loaded without workers. "
                    "Make __getitem__ depend on the index alone.",
                    1,
                )
            if wrong := wrong - random_parts:
                return DataCheck(
                    f"With {workers} workers side by side, {named(wrong)} comes out wrong. They share a file "
                    "offset, a connection or a buffer: open it in each worker, on first use.",
                    2,
                )
        notes = [f"parts that stay random when seeded ({named(random_parts)})"] * bool(random_parts)
        if not engine_for(self._loader).has_processes:
            notes.append("thread safety, as the workers were checked as processes")
        return DataCheck(unchecked=tuple(notes), checked=(f"{len(keys)} samples in workers",))

    def _check_stream(self, settings: Settings, repair: Reseeding | None = None) -> DataCheck:
        _, first, second = self._reference
        if first.complete:
            job = self._job(None, 2 * first.seconds + 1, most=2 * len(first.samples) + 2, race=True)
        else:
            projected = (length_of(self._loader.dataset) or 0) * first.seconds / max(1, len(first.samples))
            may_end = not self._is_too_long and projected < self._longest and settings.num_workers > 1
            seconds = max(1.0, may_end * self._longest / settings.num_workers)
            job = self._job(None, seconds, most=_MOST_SAMPLES // settings.num_workers, race=True)

        def read(same_seed: bool = False) -> list[Read]:
            again = dataclasses.replace(job, same_seed=same_seed)
            again = again if first.complete or not same_seed else dataclasses.replace(again, seconds=1.0)
            return self._in_workers(settings.num_workers, again, 3, repair)

        reads = read()
        if not first.complete and all(each.complete for each in reads):
            # The workers reached the end, so one process can too.
            longer = self._job(None, 1.5 * self._longest, most=_MOST_SAMPLES + 1)
            first, profiled = self._read_alone(longer, 1), second
            second = self._read_alone(longer, 2) if _is_random(first, second) else first
            self._reference = None, first, dataclasses.replace(second, kept=profiled.kept)
        self._is_too_long |= not first.complete and settings.num_workers > 1
        return streams.compare(
            first,
            second,
            reads,
            finite=first.complete or length_of(self._loader.dataset) is not None,
            dropped_below=settings.batch_size if self._loader.drop_last else None,
            draw_alike=engine_for(self._loader).has_processes and self._repeats[1],
            again=read,
        )

    def check_epochs(self) -> DataCheck:
        """Call `set_epoch` while a worker already has its copy of the dataset, as a persistent one does."""
        if not (owners := state.epoch_owners(self._loader.dataset)):
            return DataCheck()
        keys, _, _ = self._reference
        job = _StateAndSamples(self._job(keys and keys[:4], 0, most=4, least=4, same_seed=True))
        epochs = [epoch if isinstance(epoch := getattr(owner, "epoch", 0), int) else 0 for owner in owners]
        _, before = self._in_workers(1, job)[0]
        try:
            with started(self._loader, self._workspace, 1, job, 0) as persistent:
                for owner, epoch in zip(owners, epochs, strict=True):
                    owner.set_epoch(epoch + 1)
                kept_state, kept = persistent()[0]
            fresh_state, fresh = self._in_workers(1, job)[0]
        finally:
            for owner, epoch in zip(owners, epochs, strict=True):
                owner.set_epoch(epoch)
        reaches = kept == fresh if before != fresh and kept in (before, fresh) else kept_state == fresh_state
        if reaches:
            return DataCheck()
        return DataCheck(
            f"{type(owners[0]).__name__}.set_epoch() does not reach persistent workers, so every epoch would "
            "be the first. Keep the epoch in shared memory, as in torch.tensor(0).share_memory_()."
        )


def _is_random(whole: Read, start: Read) -> bool:
    """Whether the start of another pass has samples that a whole one had not. If not, a second would show nothing."""
    known = {tuple(sample.items()) for sample in whole.samples}
    return any(tuple(sample.items()) not in known for sample in start.samples)


@dataclasses.dataclass(frozen=True)
class _StateAndSamples:
    read: ReadJob

    def __call__(self, dataset: Any, workspace: Workspace) -> tuple[object, list[Digest]]:
        return state.snapshot(state.epoch_owners(dataset)), self.read(dataset, workspace).samples
