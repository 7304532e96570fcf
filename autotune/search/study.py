"""The Optuna study of a search. Each trial is asked of it before it runs: enqueued if predicted, else sampled."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from autotune.config.choices import Combination, as_combination
from autotune.config.knobs import KNOBS, WORKER_SIZING_KNOBS
from autotune.config.settings import Settings, knob_values, with_knobs
from autotune.measure.evidence import Space
from autotune.measure.records import Request

_MAX_PROPOSALS = 8  # in a row that may not run, before Optuna is taken to have no more
_MAX_CHOICE_PROPOSALS = 16  # likewise; most have run already
_NEARBY = 4  # Optuna's worker counts lie within this factor of the best one's


class Study:
    """Records the trials of one group of loaders in Optuna, and asks its TPE sampler for proposals.

    `choices` has the number of values of each of the user's choices. Trials run with `combination` of them.
    """

    def __init__(self, space: Space, seed: int, path: Path | None = None, choices: Mapping[str, int] = {}) -> None:
        self._space, self._choices = space, choices
        self.combination: Combination = ()
        self._trial: optuna.Trial | None = None
        storage = None
        if path:
            storage = optuna.storages.JournalStorage(JournalFileBackend(str(path), JournalFileOpenLock(str(path))))
        with _quiet():
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=2)
            self.study = optuna.create_study(
                storage=storage, sampler=sampler, study_name="autotune", direction="maximize"
            )

    def begin(self, request: Request) -> None:
        """Start the Optuna trial for a request that is about to run, unless Optuna's proposal has started it."""
        if request.kind == "trial":
            self._trial = self._trial or self._ask(request.settings, ())[0]
            self._trial.set_user_attr("purpose", request.purpose)

    def propose(self, around: Settings, may_run: Callable[[Settings], bool]) -> Settings | None:
        """Sample other worker knobs near `around`. Settings that may not run are told as violated constraints."""
        for _ in range(_MAX_PROPOSALS):
            self._trial, settings = self._ask(around, WORKER_SIZING_KNOBS)
            if may_run(settings):
                return settings
            self._trial.set_user_attr("purpose", "refused")
            self.tell(None)
        return None

    def propose_choices(self, may_run: Callable[[Combination], bool]) -> Combination | None:
        """Sample a combination of the user's choices that may run, or return None."""
        for _ in range(_MAX_CHOICE_PROPOSALS):
            combination = self._suggest_choices(trial := self.study.ask())
            trial.set_user_attr("purpose", "proposal")
            with _quiet():  # a failed trial teaches Optuna nothing, and the combination's own trials follow
                self.study.tell(trial, state=optuna.trial.TrialState.FAIL)
            if may_run(combination):
                return combination
        return None

    def refuse(self, combination: Combination) -> None:
        """Record a combination that failed or changed the data before any of its trials had a score."""
        self.study.enqueue_trial(self._choice_values(combination))
        self._suggest_choices(trial := self.study.ask())
        trial.set_user_attr("purpose", "refused")
        self._trial = trial
        self.tell(None)

    def _choice_values(self, combination: Combination) -> dict[str, int]:
        return {f"choice.{name}": dict(combination).get(name, 0) for name in self._choices}

    def _suggest_choices(self, trial: optuna.Trial) -> Combination:
        counts = self._choices.items()
        return as_combination(
            {name: trial.suggest_categorical(f"choice.{name}", range(count)) for name, count in counts}
        )

    def tell(self, score: float | None) -> None:
        """Finish the running trial. None is told as a violated constraint, as TPE ignores failed trials."""
        assert self._trial
        with _quiet():
            self._trial.set_constraint("failed", float(score is None))
            self.study.tell(self._trial, score or 0.0)
        self._trial = None

    def abandon(self) -> None:
        """Mark the running trial as pruned, because the budget has ended it."""
        if self._trial:
            with _quiet():
                self.study.tell(self._trial, state=optuna.trial.TrialState.PRUNED)
        self._trial = None

    def _ask(self, settings: Settings, free: tuple[str, ...]) -> tuple[optuna.Trial, Settings]:
        """Start a trial with `settings`, in which Optuna chooses the `free` knobs."""
        known = {knob: value for knob, value in knob_values(settings).items() if value is not None}
        if not settings.num_workers:
            known = {knob: value for knob, value in known.items() if not KNOBS[knob].needs_workers}
        fixed = {knob: value for knob, value in known.items() if knob not in free}
        self.study.enqueue_trial(fixed | self._choice_values(self.combination))
        self._suggest_choices(trial := self.study.ask())
        trial.set_user_attr("boosts", dict(settings.boosts))
        values = {knob: self._suggest(trial, knob, value, knob in free) for knob, value in known.items()}
        sampled = {knob: self._space.nearest(knob, values[knob]) for knob in free if knob in values}
        return trial, with_knobs(settings, **sampled)

    def _suggest(self, trial: optuna.Trial, knob: str, value: Any, is_free: bool) -> Any:
        """Ask Optuna for one knob's value. A free choice of `num_workers` stays near `value`."""
        if KNOBS[knob].is_flag:
            return trial.suggest_categorical(knob, (False, True))
        values = [value, *filter(None, self._space.options[knob])]
        if is_free and knob == "num_workers":
            values = [each for each in values if value / _NEARBY <= each <= value * _NEARBY]
        # Optuna keeps one scale for each name, and a logarithmic one has no zero.
        return trial.suggest_int(knob, min(values), max(values), log=KNOBS[knob].minimum > 0)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide Optuna's log lines and its warnings about experimental features."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
