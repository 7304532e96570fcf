"""Tune one loader through a real run, and tell the user what changes and what holds it back."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from autotune.config.knobs import EXACT_BOOSTS, KNOBS, WORKER_BOOSTS
from autotune.config.settings import (
    Settings,
    WorkerInit,
    cache_scope,
    describe_changes,
    has_other_workers,
    of_workers,
    restarts_workers,
    with_knobs,
)
from autotune.config.train_config import Config
from autotune.live_run.cache_control import CacheControl
from autotune.live_run.moves import Move
from autotune.live_run.tuner import NO_GAIN, LiveTuner
from autotune.live_run.watched_loader import WatchedLoader
from autotune.live_run.windows import LoaderFacts, Window
from autotune.loading.batches import length_of
from autotune.loading.boosts import BoostedInit, set_cache_limit, usable_boosts
from autotune.loading.hooks import apply_step_threads
from autotune.measure import accelerator
from autotune.measure.batch_timer import IntervalStats
from autotune.measure.evidence import Evidence
from autotune.measure.records import Workload
from autotune.measure.usage import resources
from autotune.profiles.identity import LoaderInfo
from autotune.report.history import HistoryEvent
from autotune.safety.checks.repeats import Refusal
from autotune.safety.seeding import chosen_seed
from autotune.search.comparison import Estimate
from autotune.search.ranking import Ranking
from autotune.training.feed import MAX_FAILURES, LiveFeed
from autotune.training.map_iterator import MapIterator
from autotune.training.permits import Permits
from autotune.training.stream_iterator import StreamIterator
from autotune.training.watchdog import SHORT_OF_MEMORY

if TYPE_CHECKING:
    from autotune.live_run.run import LiveRun

_NEAR_CEILING = 0.85  # of the step's own rate, from which workers are as good as a full cache
_WORTH_TELLING = 1.05  # a gain
_MEMO = "Its dataset keeps what it has read, and later epochs would be slower with workers that do not have that."
_EVENT_TEXTS = {
    "kept": "these settings stay",
    "dropped": "no gain: back to those before",
    "compared": "comparing again",
}


class _Start(NamedTuple):
    """Settings to go over to without a trial, as soon as the evidence allows them."""

    settings: Settings
    source: str
    gain: Estimate | None  # if it is not known, they are compared with the script's own


class LiveLoader(WatchedLoader):
    """Tunes a loader while it is used. It connects the feed, the tuner and the safety policy.

    If its workers are `fixed_because` of something, it keeps torch's own iterator, and gets only the exact boosts.
    """

    def __init__(
        self, run: LiveRun, info: LoaderInfo, baseline: Settings, loader: Any, fixed_because: str, config: Config
    ) -> None:
        super().__init__(run, info, baseline)
        set_cache_limit(config.cache_limit)
        usable, words = usable_boosts(loader) & config.allowed_boosts.keys(), EXACT_BOOSTS | {"cache": config.cache}
        offered = tuple((name, words[name] or word) for name, word in EXACT_BOOSTS.items() if name in usable)
        self.feed = LiveFeed(
            loader,
            baseline,
            self.timer,
            run.budget,
            offered=offered,
            trains=self.trains,
            listed=config.listed,
            repairs="handover" in usable,
        )
        self._offers_boosts = bool(usable & WORKER_BOOSTS.keys()) and bool(baseline.num_workers or not fixed_because)
        self.feed.fixed_because, self.has_own_iterator = fixed_because, not fixed_because
        workload = Workload(
            run.machine,
            resources(run.machine.ranks_per_node),
            baseline,
            tuple(KNOBS.keys() - WorkerInit.of(loader).fixed - {"batch_size"}),
            stream=self.feed.is_stream,
            epoch_samples=length_of(loader.dataset),
            # Asking torch would keep later forks from using the device.
            can_pin=not fixed_because and sys.platform != "darwin",
            boosts=tuple(usable),
        )
        self.permits = Permits(self.feed, workload, config.candidates, config.listed)
        # Another thread count changes the last bits of the step's sums, which a seeded script may rely on.
        is_seeded = chosen_seed() is not None and "intra_op_threads" not in config.candidates
        self._keeps_threads = is_seeded or not self.trains or config.exact
        self.tuner = LiveTuner(self, baseline)
        self.cache = CacheControl(self.feed, self.permits, self.tuner, dict(offered).get("cache"), self._note)
        self.plain = baseline  # the last best settings without boosts
        self.has_started_from_profile = False
        self._before_trial = baseline, IntervalStats()  # the best settings, and their cost when they last ran
        self._failures, self._applied = 0, baseline
        self._has_spare_pinned_memory = False  # settings that pinned have been left
        self._start: _Start | None = None
        self._told: set[str] = {fixed_because}  # the reasons that the user knows

    def start_with(self, settings: Settings, source: str, gain: Estimate | None = None) -> None:
        """Go over to a profile's settings once the first batches have given the evidence for them."""
        if cache_scope(settings):  # its gain comes only with the second epoch, and is measured then
            settings, gain = with_knobs(settings, cache=None), None
            self.cache.fill()
        self._start, self.feed.on_batch = _Start(settings, source, gain), self._try_to_start
        self.has_started_from_profile = True

    def _try_to_start(self) -> None:
        """Ask for the settings of `start_with`. The feed calls it at each batch, until there is an answer."""
        feed, baseline = self.feed, self.baseline
        assert self._start
        wanted, source, gain = self._start
        with self._run.surviving_errors():
            start = self.permits.permit(wanted, baseline) or baseline
            if self.permits.is_waiting:
                return
            self._start = feed.on_batch = None
            self._tell_reasons(gain.value if gain else None)
            if start == baseline:
                self._run.save_profile()
                return
            self.plain = dataclasses.replace(start, boosts=())
            own = None if gain else self._against_own(start)
            self.tuner.start_over(start, gain if gain and start == wanted else NO_GAIN, own)
            self._apply(start)
            self._announce(f"{describe_changes(baseline, start)} for {self.name} (from {source})")

    def _against_own(self, settings: Settings) -> Move | None:
        """Return the move that measures the gain of these settings, if the script's own can take turns with them."""
        can_compare = self.baseline.num_workers and settings.num_workers and settings != self.baseline
        return Move("own", self.baseline) if can_compare else None

    def begin(self, loader: Any, real: Callable[[], Any]) -> Any:
        """Return the iterator for `iter(loader)`: one of autotune's, whose workers can change, or else torch's."""
        feed = self.feed
        with self._run.surviving_errors():
            self.cache.bind(loader)
        if not self.has_own_iterator:
            return super().begin(loader, real)
        self._loaders.add(loader)
        with self._run.surviving_errors():
            if not feed.bind(loader) and not self._start and not feed.is_own(best := self.tuner.best):
                self._start = _Start(best, "the loader that it replaces", self.tuner.gain)
                feed.on_batch = self._try_to_start
            if not feed.evidence.is_gathered and not feed.is_own(self._applied) and not feed.failures:
                self.tuner.start_over(self.baseline)
                self._apply(self.baseline)
        kind = StreamIterator if feed.is_stream else MapIterator
        return self.timer.begin(lambda: kind(feed, loader))

    @property
    def _wanted(self) -> Settings:
        return self._applied

    def _times_workers(self, loader: Any) -> bool:
        return not self.feed.has_failed

    def _worker_init(self, init: Callable[[int], None] | None) -> BoostedInit:
        return self.feed.with_boosts(init, self.baseline)

    @property
    def _is_steady(self) -> bool:
        return (self.tuner.is_settled or not self.is_on_course) and not self.cache.is_filling

    @property
    def plan(self) -> str:
        """What the run does for it, in words."""
        gets = ["other workers"] if self.has_own_iterator and not self.feed.is_stream else []
        if self._offers_boosts:
            gets.append("boosts")
        if self.cache.scope:
            gets.append("the cache")
        listed = " and ".join(", ".join(gets).rsplit(", ", 1))
        tried = f"If it holds training back, autotune tries {listed}" if gets else "It is timed"
        return f"{tried}. {self.feed.fixed_because}".strip()

    def facts(self) -> LoaderFacts:
        facts = super().facts()
        length = facts.epoch_batches or self.feed.length
        first_draw, spawn = self.feed.first_draw_seconds, self.feed.spawn_seconds()
        return dataclasses.replace(facts, epoch_batches=length, first_draw=first_draw, spawn=spawn)

    @property
    def final_run(self) -> tuple[Settings, IntervalStats]:
        """The best settings and their cost, also if the run ends in a trial of others."""
        is_in_trial = self.current != self.tuner.best and self._before_trial[0] == self.tuner.best and self.is_on_course
        return self._before_trial if is_in_trial else super().final_run

    def _evidence(self) -> Evidence:
        return self.permits.evidence()

    def permit(self, wanted: Settings, window: Window) -> Settings | None:
        """Return the safe settings that are closest to `wanted`. If something holds them back, tell the user."""
        current, model = window.settings, Ranking(window.evidence).model
        if wanted.boosts and set(window.evidence.workload.boosts).isdisjoint(dict(wanted.boosts)):
            return None  # the rest of such a change is not worth a check and new workers
        if 0 < wanted.num_workers < (least := min(current.num_workers, self.cache.first_epoch_workers)):
            wanted = with_knobs(wanted, num_workers=least)
        if self._keeps_threads:
            wanted = with_knobs(wanted, intra_op_threads=current.intra_op_threads)
        settings = self.permits.permit(wanted, current, window.evidence.records[-1])
        rate = model.predict(wanted)
        if settings and self._would_lose_memo(settings, rate / window.analysis().ceiling):
            self.permits.reasons["memo"], settings = _MEMO, None
        self._tell_reasons(rate / window.measurement.samples_per_sec)
        return settings

    def _would_lose_memo(self, settings: Settings, share_of_ceiling: float) -> bool:
        """Whether later epochs would be slower with these workers than with the dataset's own full cache."""
        keeps_memo = self.feed.evidence.is_memoized and not restarts_workers(self.baseline)
        return keeps_memo and has_other_workers(self.baseline, settings) and share_of_ceiling < _NEAR_CEILING

    def _tell_reasons(self, gain: float | None) -> None:
        """Announce what newly holds the loader back. `gain` is what it would otherwise be expected to gain."""
        cost = f" Other settings could make it about {gain:.1f}x as fast." if gain and gain > _WORTH_TELLING else ""
        for reason in self.reasons:
            if reason not in self._told:
                self._told.add(reason)
                self._announce(f"{self.name} is held back. {reason}{cost}")

    def is_another_trying(self) -> bool:
        """Whether a loader that is read along with this one is in a trial.

        Each would take the other's gain as its own.
        """
        others = (each for each in self._run.loaders if each is not self and isinstance(each, LiveLoader))
        return any(each.tuner.trial and each.timer.is_being_read and each.is_on_course for each in others)

    @property
    def is_on_course(self) -> bool:
        """Whether the loader has, or can still get, the workers that the tuner wants."""
        return not self.feed.has_failed and (not self.feed.stop_reason or self.feed.is_own(self.tuner.wanted))

    @property
    def is_refused(self) -> bool:
        """Whether the run's evidence is against other settings for its workers."""
        return bool(self.feed.evidence.refusal)

    @property
    def has_gain(self) -> bool:
        return self.tuner.gain.value > 1

    @property
    def reasons(self) -> list[str]:
        """Why tuning has not gone further."""
        return [self.feed.stop_reason] if self.feed.stop_reason else list(self.permits.reasons.values())

    def _see(self, settings: Settings | None, stats: IntervalStats) -> None:
        """Give the tuner an interval and any failures, and apply the settings that it then wants."""
        feed, tuner, latest = self.feed, self.tuner, self.tuner.latest
        self.take_failures()
        if self.current == tuner.best:
            self._before_trial = self.current, self.recent
        if self._start or not self.is_on_course:
            return
        if self._run.is_budget_spent:
            tuner.stop()
        if feed.pinning.refusal and tuner.wanted.pin_memory != self.baseline.pin_memory:
            self._give_up_pinning()
        if not (self._run.is_budget_spent or self.is_another_trying()):
            self.cache.see(stats, has_own_memo=feed.evidence.is_memoized and not restarts_workers(self.baseline))
        tuner.see(settings, stats)
        if self._has_spare_pinned_memory and tuner.is_settled and not self.is_on_a_thread:
            self._has_spare_pinned_memory = False
            accelerator.release_pinned_memory()
        if tuner.latest and tuner.latest is not latest:
            self._stop_feeding_a_leak(tuner.latest)
        if self.is_on_course and tuner.wanted != self._applied and not feed.failures:
            self._apply(tuner.wanted)

    def _give_up_pinning(self) -> None:
        """Go on with the best settings and the script's own `pin_memory`, and say why."""
        tuner, own = self.tuner, self.baseline.pin_memory
        self._told.add(reason := self.feed.pinning.refusal)
        self._announce(f"{self.name} stays without pinning. {reason}")
        self.plain = with_knobs(self.plain, pin_memory=own)
        if (best := with_knobs(tuner.best, pin_memory=own)) == tuner.best:
            tuner.start_over(best, tuner.gain)
        else:  # its gain was in part that of pinning
            tuner.start_over(best, first=self._against_own(best))
        self._run.save_profile()

    def _stop_feeding_a_leak(self, window: Window) -> None:
        """Give added workers up if their memory has turned out to grow without bound."""
        policy = Ranking(window.evidence).policy
        if policy.memory.is_leaking and (refusal := policy.refusal(window.settings)):
            self.feed.refuse(Refusal(refusal.reason))

    def _apply(self, settings: Settings) -> None:
        """Set the step's threads and the boosts now, and ask the feed for the other settings from its next batch on."""
        if settings.intra_op_threads != self._applied.intra_op_threads:
            apply_step_threads(settings)
        self._has_spare_pinned_memory |= self._applied.pin_memory and of_workers(settings) != of_workers(self._applied)
        self.feed.wanted = self._applied = settings
        if not self.has_own_iterator:
            self.timer.set_settings(settings, self.timer.log)

    def _learn_from_failure(self, failed: Settings, why: str) -> None:
        """Go back to the script's own settings after ours have failed, and rule those out."""
        feed, is_memory = self.feed, why == SHORT_OF_MEMORY
        if not feed.stop_reason:
            # Settings that had been working get a second chance: storage may have stalled, or a worker been killed.
            if self._failures or failed != self.tuner.best or is_memory:
                self.permits.note_failure(failed, why, is_memory=is_memory)
            self._failures += 1
            if self._failures >= MAX_FAILURES:
                feed.fixed_because = f"Other settings failed {self._failures} times."
            self.permits.reasons["failure"] = f"With {describe_changes(self.baseline, failed)}: {why.rstrip('.')}."
        self._told.update(self.reasons)
        cost = f" That gives up a gain of {self.tuner.gain.value:.1f}x." if feed.stop_reason and self.has_gain else ""
        self._announce(f"back to the script's own settings for {self.name}: {why}{cost}")
        self.tuner.start_over(self.baseline)
        self.plain, self._start, feed.on_batch = self.baseline, None, None
        self._apply(self.baseline)
        self._run.save_profile()  # so that it no longer has the settings that failed

    def take_failures(self) -> None:
        """Act on what has failed since the last call."""
        while self.feed.failures:
            self._learn_from_failure(*self.feed.failures.pop(0))

    def stand_down(self) -> None:
        self.feed.stand_down()
        apply_step_threads(self.baseline)

    def _announce(self, line: str) -> None:
        """Print the line, and add it to the run's history."""
        self._note(line)
        self._run.say(line)

    def _note(self, text: str) -> None:
        self.events.append(HistoryEvent(self.clock(), text))

    def tell(self, event: str, text: str = "") -> None:
        """Put a step of the tuner's into the history, and tell the user of those that matter."""
        tuner = self.tuner
        if not tuner.best.boosts:
            self.plain = tuner.best
        if event == "trying":
            self._note(f"trying {describe_changes(tuner.best, tuner.wanted) or 'without the boosts'}")
        elif event == "again":
            self._note(text)
            self._run.say(f"for {self.name}, {text}: tuning again")
        elif event == "settled":
            gain = f", {tuner.gain.value:.2f}x the script's own" if self.has_gain else ""
            self._run.say(f"{describe_changes(self.baseline, tuner.best) or 'its own settings'} for {self.name}{gain}")
        elif event == "gained":
            self._run.save_profile()
        else:
            self._note(_EVENT_TEXTS[event])
