"""What training calls."""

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
    describe_knobs,
    knob_values,
    loader_arguments,
    monai_arguments,
    overridden_arguments,
    with_knobs,
)
from autotune.config.threads import WorkerInit
from autotune.config.train_config import Config
from autotune.loading.building import build_loader, inner_loader
from autotune.profiles.resolver import Resolution, resolve
from autotune.profiles.storage import Profile, config_of_profiles, profile_loaders
from autotune.safety.holds import has_other_workers

_log = logging.getLogger("autotune")

# A search may vary a script's batch size only if the script asked for it.
consulted = False
_has_read_choices = False


def load_tuned_loader(
    dataset: Any = None,
    *,
    config: str | os.PathLike[str] | None = None,
    train: bool = True,
    loader_cls: Callable[..., Any] | None = None,
    strict: bool = False,
    **kwargs: Any,
) -> Any:
    """A DataLoader with this machine's tuned settings. What you pass is fixed; the rest is tuned.

    `dataset=None` builds the config's dataset. `train=False` is for validation: no shuffle,
    `drop_last`, sampler or persistence is inherited, and the process's threads are left alone.
    A missing or stale profile warns, or raises ProfileError with `strict=True`.
    """
    parsed = config_of_profiles(config)
    found = _look_up(parsed, strict, kwargs, train)
    parsed = parsed.choosing(found.combination)
    if dataset is not None and train and not _has_read_choices:
        _warn_of_lost_choices(parsed)
    if train and found.profile:
        _warn_of_lost_arguments(found.profile, {*kwargs, *parsed.baseline, *parsed.arguments, *found.tuned})
    passed = {knob: kwargs[knob] for knob in KNOBS if knob in kwargs}
    knobs = parsed.baseline | found.tuned | ({} if train else {"persistent_workers": False})
    plain = with_knobs(Settings(), **knobs | passed)
    settings = _boosted(plain, found, passed) if train else plain
    if dataset is None:
        dataset = build_dataset(parsed)
    loader = configured_loader(parsed, dataset, settings, kwargs, train=train, loader_cls=loader_cls)
    if (inner := inner_loader(loader)) is not None:
        inner.worker_init_fn = _safeguarded(inner.worker_init_fn, parsed, found, plain, settings, passed)
    if train:
        settings.apply_threads()
    own = f"; {', '.join(passed)} from the call" if passed else ""
    _log.info("%s (from %s%s)", describe_knobs(knob_values(settings) | dict(settings.boosts)), found.source, own)
    return loader


def tuned_settings(config: str | os.PathLike[str] | None = None, *, strict: bool = False) -> Settings:
    """This machine's tuned settings, for code that builds its own loader."""
    parsed = config_of_profiles(config)
    found = _look_up(parsed, strict, {})
    settings = with_knobs(Settings(), **parsed.baseline | found.tuned)
    return _Configured(**knob_values(settings), _config=parsed.choosing(found.combination), _found=found)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Configured(Settings):
    """Settings whose `loader_kwargs` include the config's other loader arguments."""

    _config: dataclasses.InitVar[Config | None] = None
    _found: dataclasses.InitVar[Resolution | None] = None

    def __post_init__(self, _config: Config | None, _found: Resolution | None) -> None:
        vars(self).update(_config=_config, _found=_found)

    @property
    def choices(self) -> Mapping[str, Any]:
        global _has_read_choices
        _has_read_choices, config = True, vars(self)["_config"]
        return choice_values(config.choices, config.combination) if config else {}

    def loader_kwargs(self, **overrides: Any) -> dict[str, Any]:
        config = vars(self)["_config"]
        try:
            inherited = (
                config.build_arguments(overrides.get("dataset"), overridden_arguments(overrides)) if config else {}
            )
        except ConfigError as error:
            hint = " For a sampler that needs the dataset: DataLoader(**settings.loader_kwargs(dataset=dataset))"
            raise ConfigError(f"{error}{hint * ('dataset' not in overrides and 'sampler' in str(error))}") from None
        inherited = monai_arguments() | inherited
        if not config:
            return loader_arguments(self, inherited, overrides)
        passed, found = {knob: overrides[knob] for knob in KNOBS if knob in overrides}, vars(self)["_found"]
        settings = _boosted(plain := with_knobs(self, **passed), found, passed)
        arguments = loader_arguments(settings if settings.boosts else self, inherited, overrides)
        arguments["worker_init_fn"] = _safeguarded(arguments["worker_init_fn"], config, found, plain, settings, passed)
        return arguments

    def apply_threads(self) -> None:
        found = vars(self)["_found"]
        Settings.apply_threads(_boosted(self, found, {}) if found else self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and knob_values(self) == knob_values(other)

    __hash__ = Settings.__hash__

    def __repr__(self) -> str:
        return f"Settings({describe_knobs(knob_values(self))})"


def _warn_of_lost_choices(config: Config) -> None:
    if lost := tuple(pick for pick in config.combination if pick[0] in choices_named_in(config.dataset)):
        warn_once(
            f"The profile picks {describe_choices(config.choices, lost)}, which cannot reach a dataset that is passed "
            "in. Build yours from tuned_settings().choices, or pass none."
        )


def _warn_of_lost_arguments(profile: Profile, given: set[str]) -> None:
    """A script's own batch size and shuffling are in no config, so the call must repeat them."""
    if "batch_sampler" in given or not (seen := next(iter(profile_loaders(profile)), None)):
        return
    lost = [f"batch_size={seen.batch_size}"] * ((seen.batch_size or 1) > 1 and "batch_size" not in given)
    lost += ["shuffle=True"] * (", shuffled" in seen.name and not {"shuffle", "sampler"} & given)
    if lost:
        warn_once(
            f"The loader that was tuned had {' and '.join(lost)}, and this one has not. "
            "Give load_tuned_loader() the arguments that DataLoader had, except those to tune."
        )


def _boosted(plain: Settings, found: Resolution, passed: dict[str, Any]) -> Settings:
    if not found.boost:
        return plain
    from autotune.safety.safeguards import usable_boost  # not at the top, as it imports torch

    boosted = with_knobs(plain, **usable_boost(found) | passed)
    return boosted if boosted.boosts else plain


def _safeguarded(
    init: WorkerInit, config: Config, found: Resolution, plain: Settings, tuned: Settings, passed: dict[str, Any]
) -> WorkerInit:
    """`init` with the safeguards, if tuning has changed the loader's workers or boosted it."""
    untuned = with_knobs(Settings(), **config.baseline | passed)
    untuned = untuned if init.train or "persistent_workers" in passed else with_knobs(untuned, persistent_workers=False)
    if os.environ.get(TRIAL_VARIABLE) or not (has_other_workers(untuned, tuned) or tuned.boosts):
        return init
    from autotune.safety.safeguards import with_safeguards

    seen = next(iter(profile_loaders(found.profile)), None) if found.profile and init.train else None
    return with_safeguards(init, found.origin(config, untuned, seen, is_searched=init.train), plain, tuned)


def _look_up(config: Config, strict: bool, passed: Mapping[str, Any], train: bool = True) -> Resolution:
    global consulted
    consulted |= train
    given = [name for name in passed if passed[name] is not None]

    def changes(profile: Profile) -> list[str]:
        first = profile_loaders(profile)[:1] if train else ()
        return [change for seen in first for change in seen.changes(batch_size=passed.get("batch_size"))]

    return resolve(config, strict=strict, passed=given, changes=changes)


def build_dataset(config: Config) -> Any:
    if config.dataset is None:
        raise ConfigError(f"{config.shown}: dataset: is missing. Pass your dataset to load_tuned_loader().")
    return config.build("dataset", config.dataset)


def loader_factory(config: Config) -> Any:
    from torch.utils.data import DataLoader

    return config.build("loader._target_", config.loader_target, call=False) if config.loader_target else DataLoader


def configured_loader(
    config: Config,
    dataset: Any,
    settings: Settings,
    passed: Mapping[str, Any],
    *,
    train: bool = True,
    loader_cls: Callable[..., Any] | None = None,
) -> Any:
    """The config's loader over `dataset`, with `settings` and the caller's arguments."""
    from torch.utils.data import IterableDataset

    without = overridden_arguments(passed, train)
    if isinstance(dataset, IterableDataset):
        without |= {"shuffle", "sampler", "batch_sampler"}
    arguments = loader_arguments(settings, config.build_arguments(dataset, without), passed, train)
    asked = {*passed, *config.baseline, *config.fixed}
    return build_loader(loader_cls or loader_factory(config), dataset, arguments, asked)
