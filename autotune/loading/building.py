"""Build a loader from a config and settings. Trials and training both do it here, so what was measured is what runs."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from autotune.config.errors import ConfigError, warn_once
from autotune.config.knobs import BOOSTS, LOADER_KNOBS
from autotune.config.settings import Settings, WorkerInit, loader_arguments, overridden_arguments, with_knobs
from autotune.config.train_config import Config
from autotune.profiles.resolver import Resolution


def accepted_knobs(factory: Callable[..., Any]) -> set[str]:
    """Return the loader knobs that a class or a factory has parameters for."""
    parameters = inspect.signature(factory).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return set(LOADER_KNOBS)
    return set(LOADER_KNOBS).intersection(parameters)


def inner_loader(loader: Any, depth: int = 3) -> Any:
    """Return the DataLoader that `loader` is or holds, as timm's and WebDataset's wrappers do, or else None.

    It looks `depth` levels deep into attributes, and into the first items of lists and tuples.
    """
    from torch.utils.data import DataLoader

    if issubclass(type(loader), DataLoader):
        return loader
    if not depth:
        return None
    held = loader[:16] if isinstance(loader, list | tuple) else getattr(loader, "__dict__", {}).values()
    return next((found for item in held if (found := inner_loader(item, depth - 1)) is not None), None)


def build_loader(factory: Callable[..., Any], dataset: Any, arguments: Mapping[str, Any], asked: set[str]) -> Any:
    """Call `factory` with the knobs that it takes. Those in `asked` are passed regardless."""
    refused = set(LOADER_KNOBS) - accepted_knobs(factory) - asked
    given = {name: value for name, value in arguments.items() if name not in refused}
    init: WorkerInit = given.pop("worker_init_fn")
    if init.user_fn is not None:
        given["worker_init_fn"] = init.user_fn
    signature = inspect.signature(factory)
    if "persistent_workers" in signature.parameters:
        given.setdefault("persistent_workers", False)  # timm's default is True, even without workers
    try:
        signature.bind(dataset, **given)
    except TypeError as error:
        name = getattr(factory, "__name__", factory)
        raise ConfigError(f"loader: {name} cannot be called with these arguments: {error}.") from None
    loader = factory(dataset, **given)
    if (inner := inner_loader(loader)) is not None:
        # Chained afterwards: MONAI installs its own function only if none is passed.
        inner.worker_init_fn = dataclasses.replace(init, user_fn=inner.worker_init_fn)
    return loader


def settings_of(loader: Any) -> Settings:
    """Read the knobs off a DataLoader. The thread counts are left as None."""
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return Settings(
        int(loader.num_workers),
        batch_size if isinstance(batch_size, int) else None,
        loader.prefetch_factor,
        bool(loader.pin_memory),
        bool(loader.persistent_workers),
    )


def build_dataset(config: Config) -> Any:
    """Build the config's dataset."""
    if config.dataset is None:
        raise ConfigError(f"{config.display_path}: dataset: is missing. Pass your dataset to load_tuned_loader().")
    return config.build("dataset", config.dataset)


def loader_factory(config: Config) -> Any:
    """Return the class or function that makes the config's loader."""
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
    """Build the config's loader over `dataset`, with `settings` and the arguments that the caller `passed`."""
    from torch.utils.data import IterableDataset

    without = overridden_arguments(passed, train)
    if isinstance(dataset, IterableDataset):
        without |= {"shuffle", "sampler", "batch_sampler"}
    arguments = loader_arguments(settings, config.build_arguments(dataset, without), passed, train)
    asked = {*passed, *config.baseline, *config.fixed}
    return build_loader(loader_cls or loader_factory(config), dataset, arguments, asked)


def with_boosts(plain: Settings, resolution: Resolution, passed: Mapping[str, Any] = {}) -> Settings:
    """Add the profile's boosts to `plain`, with the knobs that go with them, except those that the caller `passed`.

    Returns `plain`, with a warning, if this torch version or platform lacks something for a boost.
    """
    if not resolution.boost:
        return plain
    from autotune.loading.boosts import unsupported_boosts  # not at the top, as it imports torch

    if lacking := unsupported_boosts(resolution.boost.keys() & BOOSTS.keys()):
        warn_once(
            f"This torch version or platform does not support the boost '{min(lacking)}' of {resolution.source}. "
            "Using its plain settings."
        )
        return plain
    boosted = with_knobs(plain, **{**resolution.boost, **passed})
    return boosted if boosted.boosts else plain
