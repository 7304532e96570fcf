"""The search's trials as an Optuna study, whose sampler proposes settings around the best so far."""

import warnings
from collections.abc import Callable
from typing import Any

import optuna

from autotune.search.space import Space
from autotune.settings import KNOBS, Settings, changed, knob_values

_SUGGESTIONS = 12


class Study:
    """A parameter is a place in its knob's sorted values, so that the sampler knows which are neighbours."""

    def __init__(self, space: Space, baseline: Settings, seed: int) -> None:
        self._space = space
        self._values = {
            knob: sorted({*space.options[knob], getattr(baseline, knob)}, key=lambda value: value or 0)
            for knob in KNOBS
        }
        self._pending: dict[Settings, optuna.Trial] = {}
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=2)
        self.study = optuna.create_study(direction="maximize", sampler=sampler)
        optuna.logging.set_verbosity(verbosity)

    def _ask(self) -> tuple[optuna.Trial, dict[str, Any]]:
        trial = self.study.ask()
        places = {knob: trial.suggest_int(knob, 0, len(values) - 1) for knob, values in self._values.items()}
        return trial, {knob: self._values[knob][place] for knob, place in places.items()}

    def explore(self, promising: Callable[[Settings], bool]) -> Settings | None:
        """The sampler's first suggestion that could still gain. The others are pruned without running."""
        for _ in range(_SUGGESTIONS):
            trial, knobs = self._ask()
            settings = self._space.snap(changed(Settings(), **knobs))
            if promising(settings):
                self._pending[settings] = trial
                return settings
            self.study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        return None

    def tell(self, settings: Settings, score: float | None) -> None:
        """A failure is a violated constraint: the sampler would ignore a failed trial, and return to it."""
        trial = self._pending.pop(settings, None)
        if trial is None:
            places = {}
            for knob, value in knob_values(settings).items():
                values = self._values[knob]
                places[knob] = values.index(value if value in values else self._space.nearest(knob, value))
            self.study.enqueue_trial(places)
            trial, _ = self._ask()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            trial.set_constraint("failed", float(score is None))
        self.study.tell(trial, score or 0.0)
