"""What a live loader may be given: the config's limits, the memory budget, and the data checks."""

import inspect
import sys
import time
from typing import Any

import torch

from autotune.config.knobs import KNOBS, KnobBounds
from autotune.config.settings import Settings, with_knobs
from autotune.config.train_config import Config
from autotune.live_run.checks import Found, check_data, check_sampler, checker_for
from autotune.live_run.faults import is_from_a_signal
from autotune.live_run.feed import LiveFeed, loading_knobs, queued_batches
from autotune.live_run.memory import memory_of
from autotune.loading.batches import BatchSize
from autotune.loading.boosts import usable_boosts
from autotune.loading.engines import Engine
from autotune.loading.fingerprints import loading_state
from autotune.measure.failures import failure_from
from autotune.safety.holds import has_other_workers, restarts_workers
from autotune.safety.in_training import is_read_once

_CHOSEN_SEED = 2**32  # torch's own are far larger than those that people choose
_NARROWER = 0.8
_STREAM_ORDER = "Other workers would give its stream in another order. 'autotune search' tunes those."


class Clearance:
    """`reasons` says what it has refused."""

    def __init__(self, feed: LiveFeed, config: Config, loader: Any, *, trains: bool) -> None:
        self._feed, self._config, self._trains = feed, config, trains
        self._passed = {*getattr(loader.worker_init_fn, "fixed", ()), "batch_size"}
        self._fixed = {*self._passed, *config.fixed}
        is_reproducible = torch.initial_seed() < _CHOSEN_SEED and "intra_op_threads" not in config.candidates
        if is_reproducible or not trains:  # another count changes the last bits of the step's sums
            self._fixed.add("intra_op_threads")
        self.boosts = usable_boosts(loader) & config.allowed_boosts.keys() if trains else set()
        self.most_workers = max(KNOBS["num_workers"].values(KnobBounds(0, None, None)))
        self.size, self.seconds, self.reasons = BatchSize(), 0.0, dict[str, str]()
        self.found: Found | None = None
        self._trace: object = None
        self._equal: dict[Any, bool] = {}  # by the boosts, whether batches stayed equal with them

    def permit(
        self, settings: Settings, now: Settings, *, is_checked: bool = False, is_start: bool = False
    ) -> Settings | None:
        """The nearest settings that are safe, if they are not those of `now`. A profile may say `is_checked`."""
        if settings.boosts and not (is_start or self.boosts.intersection(dict(settings.boosts))):
            return None  # the rest of such a move is not worth a check and new workers
        fixed = self._passed if is_start else self._fixed  # a profile or the config may set what is then left alone
        settings = with_knobs(settings, **{knob: getattr(now, knob) for knob in fixed})
        if self._feed.final or self._feed.loader is None or (settings := self._narrowed(settings, now)) == now:
            return None
        # Loading in place could leave a file open, which later workers would share. Indexing opens none.
        is_in_place = not (settings.num_workers or settings.boosts or is_checked)
        if is_in_place and now.num_workers and self._feed.fallback.num_workers:
            return None
        if loading_knobs(settings) == loading_knobs(now):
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
        most = max(now.num_workers, min(self.most_workers, feed.length or self.most_workers))
        knobs["num_workers"] = min(settings.num_workers, most)
        for knob, listed in self._config.candidates.items():
            if listed and (value := knobs.get(knob, getattr(settings, knob))) not in (None, getattr(now, knob)):
                knobs[knob] = min(listed, key=lambda each: abs(each - value))
        if feed.rebuilt or own.persistent_workers or (self.found and self.found.keeps_samples):
            knobs["persistent_workers"] = own.persistent_workers
        if self._feed.is_stream and knobs["num_workers"] != max(1, own.num_workers):
            knobs["num_workers"], self.reasons["stream"] = max(1, own.num_workers), _STREAM_ORDER
        settings = with_knobs(settings, **knobs)
        return self._within_memory(settings, now) if queued_batches(settings) > queued_batches(now) else settings

    def _within_memory(self, settings: Settings, now: Settings) -> Settings:
        memory = memory_of(self._feed, now, self.size)
        while (shortage := memory.shortage(settings, spare=self._trains)) and queued_batches(settings) > queued_batches(
            now
        ):
            self.reasons["memory"] = shortage
            if (settings.prefetch_factor or 0) > (now.prefetch_factor or 2):
                settings = with_knobs(settings, prefetch_factor=(settings.prefetch_factor or 0) // 2)
            else:
                settings = with_knobs(settings, num_workers=int(_NARROWER * settings.num_workers))
        return settings if queued_batches(settings) > queued_batches(now) else now

    def _as_checked(self, settings: Settings, now: Settings) -> Settings:
        """A search does not look at the sampler."""
        with checker_for(self._feed) as checker:
            check_sampler(self._feed, checker)
        return self._within_the_lead(settings, now)

    def _checked(self, settings: Settings, now: Settings) -> Settings:
        feed, own = self._feed, self._feed.own
        if (
            self._feed.is_stream
            and not has_other_workers(own, settings)
            and restarts_workers(own)
            and not settings.boosts
        ):
            return settings  # the same workers from the same seed
        if self._feed.is_stream and (not feed.pace.pass_batches or is_read_once(feed.loader.dataset)):
            return now
        with checker_for(self._feed) as checker:
            is_traced = not now.num_workers and self._trace != (trace := loading_state(feed.loader))
            if settings.num_workers and (is_traced or not self.found):
                self.found = check_data(feed, checker, settings, trains=self._trains)
                self._trace = None if now.num_workers else trace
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
        lead = queued_batches(self._feed.own)
        if self._feed.is_stream or self._feed.may_draw_early or queued_batches(settings) <= lead:
            return settings
        self.reasons["sampler"] = (
            "Its sampler draws from the global random numbers or from a lasting iterator all through an epoch, so "
            "loading further ahead would change the order."
        )
        workers = min(lead, settings.num_workers)
        return with_knobs(settings, num_workers=workers, prefetch_factor=lead // workers) if workers else now


def _can_start_workers(loader: Any) -> bool:
    """A worker that is not forked imports the script, which must not then start training."""
    main = sys.modules["__main__"]
    if Engine.processes(loader).get_start_method() == "fork" or not hasattr(main, "__file__"):
        return True
    return "__main__" in inspect.getsource(main)
