"""Give training the settings of this machine's profile."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from autotune.config.choices import choice_values, choices_named_in, describe_choices
from autotune.config.environment import TRIAL_VARIABLE
from autotune.config.errors import ConfigError, warn_once
from autotune.config.knobs import KNOBS
from autotune.config.settings import (
    Settings,
    WorkerInit,
    describe_knobs,
    knob_values,
    loader_arguments,
    monai_arguments,
    needs_safeguards,
    overridden_arguments,
    with_knobs,
)
from autotune.config.train_config import Config, ConfigPath
from autotune.loading.building import build_dataset, configured_loader, inner_loader, with_boosts
from autotune.profiles.resolver import Resolution, resolve
from autotune.profiles.storage import config_of_profiles

_log = logging.getLogger("autotune")

_has_read_choices = False


def load_tuned_loader(
    dataset: Any = None,
    *,
    config: ConfigPath = None,
    train: bool = True,
    loader_cls: Callable[..., Any] | None = None,
    strict: bool = False,
    **kwargs: Any,
) -> Any:
    """Return a DataLoader with this machine's tuned settings. What you pass is fixed; the rest is tuned.

    `dataset=None` builds the config's dataset. `train=False` is for validation: no shuffle, `drop_last`, sampler or
    persistence is inherited, and the process's threads are left alone. A missing or stale profile warns, or raises
    ProfileError with `strict=True`.
    """
    resolution = resolve(config_of_profiles(config), passed=kwargs, train=train, strict=strict)
    if train:
        if dataset is not None and not _has_read_choices:
            _warn_of_lost_choices(resolution.config)
        _warn_of_lost_arguments(resolution, kwargs)
    passed = {knob: kwargs[knob] for knob in KNOBS if knob in kwargs}
    forced = passed if train else {"persistent_workers": False} | passed
    plain = with_knobs(Settings(), **resolution.config.baseline | resolution.knobs | forced)
    settings = with_boosts(plain, resolution, passed)
    if dataset is None:
        dataset = build_dataset(resolution.config)
    loader = configured_loader(resolution.config, dataset, settings, kwargs, train=train, loader_cls=loader_cls)
    if (inner := inner_loader(loader)) is not None:
        inner.worker_init_fn = _safeguarded(inner.worker_init_fn, resolution, forced, plain, settings)
    if train:
        settings.apply_threads()
    own = f"; {', '.join(passed)} from the call" if passed else ""
    _log.info("%s (from %s%s)", describe_knobs(knob_values(settings) | dict(settings.boosts)), resolution.source, own)
    return loader


def tuned_settings(config: ConfigPath = None, *, strict: bool = False) -> Settings:
    """Return this machine's tuned settings, for code that builds its own loader."""
    resolution = resolve(config_of_profiles(config), strict=strict)
    settings = with_knobs(Settings(), **resolution.config.baseline | resolution.knobs)
    return _ResolvedSettings(**knob_values(settings), _resolution=resolution)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _ResolvedSettings(Settings):
    """What `tuned_settings()` returns. Its methods also apply the config's other arguments and the profile's boosts."""

    _resolution: dataclasses.InitVar[Resolution | None] = (
        None  # not a field, so that `dataclasses.asdict` has only knobs
    )

    def __post_init__(self, _resolution: Resolution | None) -> None:
        vars(self)["_resolution"] = _resolution

    @property
    def choices(self) -> Mapping[str, Any]:
        global _has_read_choices
        _has_read_choices, resolution = True, vars(self)["_resolution"]
        return choice_values(resolution.config.choices, resolution.config.combination) if resolution else {}

    def loader_kwargs(self, **overrides: Any) -> dict[str, Any]:
        """Return the DataLoader's arguments, with the config's other arguments, the boosts and the safeguards."""
        if not (resolution := vars(self)["_resolution"]):
            return Settings.loader_kwargs(self, **overrides)
        try:
            inherited = resolution.config.build_arguments(overrides.get("dataset"), overridden_arguments(overrides))
        except ConfigError as error:
            if "dataset" in overrides or "sampler" not in str(error):
                raise
            hint = "For a sampler that needs the dataset: DataLoader(**settings.loader_kwargs(dataset=dataset))"
            raise ConfigError(f"{error} {hint}") from None
        passed = {knob: overrides[knob] for knob in KNOBS if knob in overrides}
        plain = with_knobs(self, **passed)
        settings = with_boosts(plain, resolution, passed)
        arguments = loader_arguments(settings if settings.boosts else self, monai_arguments() | inherited, overrides)
        arguments["worker_init_fn"] = _safeguarded(arguments["worker_init_fn"], resolution, passed, plain, settings)
        return arguments

    def apply_threads(self) -> None:
        resolution = vars(self)["_resolution"]
        Settings.apply_threads(with_boosts(self, resolution) if resolution else self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and knob_values(self) == knob_values(other)

    __hash__ = Settings.__hash__

    def __repr__(self) -> str:
        return f"Settings({describe_knobs(knob_values(self))})"


def _safeguarded(
    init: WorkerInit, resolution: Resolution, passed: dict[str, Any], plain: Settings, tuned: Settings
) -> WorkerInit:
    """Mark a loader's `worker_init_fn` for the safeguards. In a search it needs none, as the search sets the knobs."""
    baseline = with_knobs(Settings(), **resolution.config.baseline | passed)
    if os.environ.get(TRIAL_VARIABLE) or not needs_safeguards(baseline, tuned):
        return init
    from autotune.training.safeguards import with_safeguards

    return with_safeguards(init, resolution.tuning_info(baseline, plain), tuned)


def _warn_of_lost_choices(config: Config) -> None:
    if lost := tuple(pick for pick in config.combination if pick[0] in choices_named_in(config.dataset)):
        warn_once(
            f"The profile picks {describe_choices(config.choices, lost)}, which cannot reach a dataset that is passed "
            "in. Build yours from tuned_settings().choices, or pass none."
        )


def _warn_of_lost_arguments(resolution: Resolution, passed: Mapping[str, Any]) -> None:
    """Warn if the call does not repeat the batch size or the shuffling of the script's loader. No config has them."""
    given, recorded = (
        {*passed, *resolution.config.baseline, *resolution.config.arguments, *resolution.knobs},
        resolution.recorded,
    )
    if not recorded or "batch_sampler" in given:
        return
    lost = []
    if (recorded.batch_size or 1) > 1 and "batch_size" not in given:
        lost.append(f"batch_size={recorded.batch_size}")
    if recorded.id.is_shuffled and not {"shuffle", "sampler"} & given:
        lost.append("shuffle=True")
    if lost:
        warn_once(
            f"The loader that was tuned had {' and '.join(lost)}, and this one has not. "
            "Give load_tuned_loader() the arguments that DataLoader had, except those to tune."
        )
