"""What a live loader may be given: the config's limits, the memory budget, and the data checks."""

import contextlib
import dataclasses
import inspect
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from autotune import machine
from autotune.boosts.applying import usable_for
from autotune.config import Config
from autotune.engines.internals import index_sampler
from autotune.engines.steered import keeping_interrupts
from autotune.engines.stock import Engine, leaving_no_worker
from autotune.holds import NO_WORKERS, has_other_workers, restarts
from autotune.knobs import KNOBS, Room
from autotune.measure import state
from autotune.measure.batches import Size, length_of
from autotune.measure.check.checker import Checker
from autotune.measure.check.draws import draws_at_all
from autotune.measure.failures import failure_from
from autotune.measure.repairs.reseeding import held_generators
from autotune.measure.usage import resources
from autotune.measure.workspace import Workspace
from autotune.records import Loads, Measurement, Record, Request, Workload
from autotune.search.evidence import Evidence
from autotune.search.memory import Memory
from autotune.search.space import Space
from autotune.settings import Settings, changed
from autotune.steering.faults import is_from_a_signal
from autotune.steering.feed import LiveFeed, in_flight, of_loading
from autotune.steering.samplers import DrawsAsItGoes, is_torchs
from autotune.steering.seeding import Salts, salts_here
from autotune.vetting import STREAM_SECONDS, is_read_once

_CHOSEN_SEED = 2**32  # torch's own are far larger than those that people choose
_NARROWER = 0.8
_STREAM_ORDER = "Other workers would give its stream in another order. 'autotune search' tunes those."


@dataclasses.dataclass(frozen=True)
class _Found:
    """What the checks say of a loader."""

    refusal: str = ""  # why no other copies of the dataset may read it
    keeps_samples: bool = False
    reseed: bool = False


class Clearance:
    """`reasons` says what it has refused."""

    def __init__(self, feed: LiveFeed, config: Config, loader: Any, *, trains: bool) -> None:
        self._feed, self._config, self._trains = feed, config, trains
        self._passed = {*getattr(loader.worker_init_fn, "fixed", ()), "batch_size"}
        self._fixed = {*self._passed, *config.fixed}
        is_reproducible = torch.initial_seed() < _CHOSEN_SEED and "intra_op_threads" not in config.candidates
        if is_reproducible or not trains:  # another count changes the last bits of the step's sums
            self._fixed.add("intra_op_threads")
        self.boosts = usable_for(loader) & config.allowed_boosts.keys() if trains else set()
        self.most_workers = max(KNOBS["num_workers"].values(Room(0, None, None)))
        self.size, self.seconds, self.reasons = Size(), 0.0, dict[str, str]()
        self.found: _Found | None = None
        self._trace: object = None
        self._equal: dict[Any, bool] = {}  # by the boosts, whether batches stayed equal with them

    def permit(
        self, settings: Settings, now: Settings, *, is_checked: bool = False, is_start: bool = False
    ) -> Settings | None:
        """The nearest settings that are safe, if they are not those of `now`. A profile may say `is_checked`."""
        fixed = self._passed if is_start else self._fixed  # a profile or the config may set what is then left alone
        settings = changed(settings, **{knob: getattr(now, knob) for knob in fixed})
        if self._feed.final or self._feed.loader is None or (settings := self._narrowed(settings, now)) == now:
            return None
        # Loading in place could leave a file open, which later workers would share. Indexing opens none.
        if (
            now.num_workers
            and self._feed.fallback.num_workers
            and not (settings.num_workers or settings.boosts or is_checked)
        ):
            return None
        if of_loading(settings) == of_loading(now):
            return settings
        if not (self._feed.own.num_workers or _can_start_workers(self._feed.loader)):
            self._feed.final = "The script has no __main__ guard, so each worker would run it again"
            return None
        began = time.perf_counter()
        try:
            settings = self._as_checked(settings, now) if is_checked else self._checked(settings, now)
        except Exception as error:  # the script's own settings may well work
            if is_from_a_signal(error):
                raise
            self._feed.final = f"Its data could not be checked in a worker ({failure_from(error, 'load').message})"
            return None
        finally:
            self.seconds += time.perf_counter() - began
        return None if settings == now else settings

    def _narrowed(self, settings: Settings, now: Settings) -> Settings:
        """All that can be said without running anything."""
        feed, own = self._feed, self._feed.own
        knobs: dict[str, Any] = {name: None for name, _ in settings.boosts if name not in self.boosts}
        knobs["num_workers"] = min(
            settings.num_workers, max(now.num_workers, min(self.most_workers, feed.length or 2**31))
        )
        for knob, listed in self._config.candidates.items():
            if listed and (value := knobs.get(knob, getattr(settings, knob))) not in (None, getattr(now, knob)):
                knobs[knob] = min(listed, key=lambda each: abs(each - value))
        if feed.rebuilt or own.persistent_workers or (self.found and self.found.keeps_samples):
            knobs["persistent_workers"] = own.persistent_workers
        if self._feed.is_stream and knobs["num_workers"] != max(1, own.num_workers):
            knobs["num_workers"], self.reasons["stream"] = max(1, own.num_workers), _STREAM_ORDER
        settings = changed(settings, **knobs)
        return self._within_memory(settings, now) if in_flight(settings) > in_flight(now) else settings

    def _within_memory(self, settings: Settings, now: Settings) -> Settings:
        memory = self.memory(now)
        while (shortage := memory.shortage(settings, spare=self._trains)) and in_flight(settings) > in_flight(now):
            self.reasons["memory"] = shortage
            if (settings.prefetch_factor or 0) > (now.prefetch_factor or 2):
                settings = changed(settings, prefetch_factor=(settings.prefetch_factor or 0) // 2)
            else:
                settings = changed(settings, num_workers=int(_NARROWER * settings.num_workers))
        return settings if in_flight(settings) > in_flight(now) else now

    def memory(self, now: Settings) -> Memory:
        """The search's budget, for all the node's ranks, from what one batch and one worker are seen to take."""
        loader, size, here = self._feed.loader, self.size, machine.detect()
        workload = Workload(
            here,
            resources(here.ranks_per_node),
            now,
            (),
            epoch_samples=length_of(loader.dataset),
            object_bytes=state.object_bytes(loader.dataset),
        )
        sizes = {"batch_bytes": size.total, "shared_bytes": size.shared, "batch_tensors": size.tensors}
        seen = Measurement(0, 0, 0, self._feed.pace.batch_samples or 1, 0, loads=self._of_a_worker(), **sizes)  # type: ignore[arg-type]
        return Memory(Evidence(workload, Space({}, ()), (Record(Request("trial", now), seen),)))

    def _of_a_worker(self) -> Loads | None:
        workers = self._feed.workers()
        with contextlib.suppress(psutil.Error, IndexError):
            used = psutil.Process(workers[0].pid).memory_full_info()
            return Loads(0, (), (), 0.0, private=used.uss, shared=used.rss - used.uss)
        return None

    def _as_checked(self, settings: Settings, now: Settings) -> Settings:
        """A search does not look at the sampler."""
        with self._checker() as checker:
            self._check_sampler(checker)
        return self._within_the_lead(settings, now)

    def _checked(self, settings: Settings, now: Settings) -> Settings:
        feed, own = self._feed, self._feed.own
        if self._feed.is_stream and not has_other_workers(own, settings) and restarts(own) and not settings.boosts:
            return settings  # the same workers from the same seed
        if self._feed.is_stream and (not feed.pace.pass_batches or is_read_once(feed.loader.dataset)):
            return now
        with self._checker() as checker:
            is_traced = not now.num_workers and self._trace != (trace := state.trace(feed.loader))
            if settings.num_workers and (is_traced or not self.found):
                self.found, self._trace = self._check(checker, settings), None if now.num_workers else trace
            if self.found and self.found.refusal:
                feed.final = self.found.refusal
                return now
            settings = self._within_the_lead(self._narrowed(settings, now), now)
            names = settings.boosts
            if names and names != now.boosts and names not in self._equal:
                self._equal[names] = not checker.check_boosts(settings).problem
            if not self._equal.get(names, True):
                self.boosts -= dict(names).keys()
                return now
        return settings

    def _within_the_lead(self, settings: Settings, now: Settings) -> Settings:
        lead = in_flight(self._feed.own)
        if self._feed.is_stream or self._feed.may_draw_early or in_flight(settings) <= lead:
            return settings
        self.reasons["sampler"] = (
            "Its sampler draws from the global random numbers or from a lasting iterator all through an epoch, so "
            "loading further ahead would change the order."
        )
        workers = min(lead, settings.num_workers)
        return changed(settings, num_workers=workers, prefetch_factor=lead // workers) if workers else now

    @contextlib.contextmanager
    def _checker(self) -> Iterator[Checker]:
        feed = self._feed
        with tempfile.TemporaryDirectory() as folder, leaving_no_worker(), keeping_interrupts():
            workspace = Workspace(folder, feed.patience(feed.loader))
            yield Checker(lambda: feed.loader, workspace, self._keys, feed.own, STREAM_SECONDS)

    def _keys(self, count: int) -> list[Any]:
        """Those that were read last. The sampler's own would use up its random numbers."""
        loader, items = self._feed.loader, reversed(self._feed.recent)
        keys = list(items) if loader.batch_sampler is None else [key for item in items for key in item]
        return (keys or list(range(min(count, len(loader.dataset)))))[:count]

    def _check_sampler(self, checker: Checker) -> None:
        sampler = index_sampler(self._feed.loader)
        self._feed.may_draw_early = is_torchs(sampler) or not checker.reference.in_workers(0, DrawsAsItGoes(sampler))[0]

    def _check(self, checker: Checker, settings: Settings) -> _Found:
        feed, own = self._feed, self._feed.own
        if own.num_workers == 1:  # it may share a file with the check's workers
            feed.wait_until_idle()
        check = checker.check(settings if self._feed.is_stream else changed(settings, num_workers=2))
        if reason := check.problem or next((hold.reason for hold in check.holds if hold.against != NO_WORKERS), ""):
            return _Found(reason)
        keeps = checker.inspect().kept is not None
        if keeps and not restarts(own):
            return _Found("Its dataset keeps what it has read, and other workers would not have that")
        if self._feed.is_stream:
            _, first, second = checker.reference.passes
            is_fixed = first.complete and first.samples == second.samples
            return _Found("" if is_fixed else "Its stream is random, or too long to be checked", keeps)
        if not self._trains and (draws_at_all(checker.reference) or held_generators(feed.loader.collate_fn)):
            return _Found("It draws random numbers, and other workers would evaluate on other ones")
        self._check_sampler(checker)
        return _Found("", keeps, check.reseed)

    def salts(self) -> Salts:
        """How the script's own first worker seeds its generators, which may depend on the rank."""
        with self._checker() as checker:
            salts: Salts = checker.reference.in_workers(1, _Salts(self._feed.loader.collate_fn))[0]
        return salts


@dataclasses.dataclass(frozen=True)
class _Salts:
    collate: Any

    def __call__(self, dataset: Any, workspace: Workspace) -> Salts:
        return salts_here(dataset, self.collate)


def _can_start_workers(loader: Any) -> bool:
    """A worker that is not forked imports the script, which must not then start training."""
    main = sys.modules["__main__"]
    if Engine.processes(loader).get_start_method() == "fork" or not hasattr(main, "__file__"):
        return True
    return "__main__" in inspect.getsource(main)
