"""Build a loader from settings. Trials and training both come here, so what was measured is what runs."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from autotune.config.errors import ConfigError
from autotune.config.knobs import LOADER_KNOBS
from autotune.config.settings import Settings
from autotune.config.threads import WorkerInit


def accepted_knobs(factory: Callable[..., Any]) -> set[str]:
    """The loader knobs that a class or a factory takes."""
    parameters = inspect.signature(factory).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return set(LOADER_KNOBS)
    return set(LOADER_KNOBS).intersection(parameters)


def inner_loader(loader: Any, depth: int = 3) -> Any:
    """The DataLoader that `loader` is or holds, as timm's and WebDataset's wrappers do. Else None."""
    from torch.utils.data import DataLoader

    if issubclass(type(loader), DataLoader):
        return loader
    held = loader[:16] if isinstance(loader, list | tuple) else getattr(loader, "__dict__", {}).values()
    for item in held if depth else ():
        if (found := inner_loader(item, depth - 1)) is not None:
            return found
    return None


def build_loader(factory: Callable[..., Any], dataset: Any, arguments: Mapping[str, Any], asked: set[str]) -> Any:
    """Call `factory` with the knobs that it takes. Those in `asked` are passed regardless."""
    refused = set(LOADER_KNOBS) - accepted_knobs(factory) - asked
    given = {name: value for name, value in arguments.items() if name not in refused}
    init: WorkerInit = given.pop("worker_init_fn")
    if init.then is not None:
        given["worker_init_fn"] = init.then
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
        inner.worker_init_fn = dataclasses.replace(init, then=inner.worker_init_fn)
    return loader


def settings_of(loader: Any) -> Settings:
    """The loader knobs of a DataLoader."""
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return Settings(
        int(loader.num_workers),
        batch_size if isinstance(batch_size, int) else None,
        loader.prefetch_factor,
        bool(loader.pin_memory),
        bool(loader.persistent_workers),
    )
