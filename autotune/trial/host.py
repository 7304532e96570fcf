"""The host of a config with `dataset` and `step`: the built-in training loop."""

import inspect
import os
import time
from collections.abc import Callable
from typing import Any

from autotune.building import accepted_knobs, inner_loader
from autotune.config import Config, load_config
from autotune.errors import ConfigError
from autotune.loader import build_dataset, configured_loader, loader_factory
from autotune.settings import THREAD_KNOBS, Settings, changed
from autotune.trial.link import Link, orders


def main() -> None:
    link = Link()
    try:
        _serve(load_config(orders().config), link)
    except BaseException as error:
        link.fail(error)
        time.sleep(60)  # the driver ends this process, and its workers with it


def _serve(config: Config, link: Link) -> None:
    import torch

    from autotune.script.identity import Names
    from autotune.trial.feed import Feed
    from autotune.trial.source import Source, collecting_iterators

    torch.manual_seed(orders().seed + orders().drawn)
    distributed = os.environ.get("_AUTOTUNE_JOIN") == "1"
    if distributed:
        _join_process_group()
    dataset = build_dataset(config)
    _check_dataset(config, dataset)
    # A sampler is built once, and is the same for every trial.
    passed = config.build_arguments(dataset, set())
    if distributed and not isinstance(dataset, torch.utils.data.IterableDataset):
        passed = _sharded(dataset, passed)
    factory = loader_factory(config)

    def make(settings: Settings) -> Any:
        return configured_loader(config, dataset, settings, passed, loader_cls=factory)

    started: list[Any] = []
    with collecting_iterators(started):
        template = inner_loader(make(changed(Settings(), **config.baseline | config.fixed)))
    for pool in filter(None, (reference() for reference in started)):
        pool._shutdown_workers()
    if template is None:
        raise ConfigError(f"{config.shown}: loader._target_: gives no DataLoader, nor an object that holds one.")
    step = _step(config)
    tunable = accepted_knobs(factory) | set(THREAD_KNOBS)
    if "batch_sampler" in passed or template.batch_sampler is None:
        tunable.discard("batch_size")
    source = Source(template, make, counter=sample_counter(config))
    for batch in Feed(config, link, source, tunable, loader=Names().of(template)).batches():
        step(batch)


def sample_counter(config: Config) -> Any:
    return config.count_samples and config.build("count_samples", config.count_samples, call=False)


def _check_dataset(config: Config, dataset: Any) -> None:
    from torch.utils.data import DataLoader, IterableDataset

    from autotune.trial.feed import EMPTY
    from autotune.trial.sampling import length_of

    problem = None
    if isinstance(dataset, DataLoader):
        problem = "dataset: gave a DataLoader. Return its dataset, and put its arguments under 'loader:'."
    elif isinstance(dataset, IterableDataset):
        for name in ("shuffle", "sampler", "batch_sampler"):
            if config.arguments.get(name):
                problem = f"loader.{name}: cannot go with an IterableDataset. Remove it."
    elif not hasattr(dataset, "__getitem__"):
        problem = f"dataset: gave {type(dataset).__name__}, which is not a Dataset. Is a 'return' missing?"
    elif length_of(dataset) == 0:
        problem = EMPTY
    if problem:
        raise ConfigError(f"{config.shown}: {problem}")


def _step(config: Config) -> Callable[[Any], object]:
    if config.step_kind == "sleep":
        return lambda batch: time.sleep(config.step / 1000)
    if config.step_kind == "none":
        return lambda batch: None
    step: Callable[[Any], object] = config.build("step", config.step)
    if not callable(step):
        raise ConfigError(f"{config.shown}: step: must return a function step(batch), not {type(step).__name__}.")
    try:
        inspect.signature(step).bind(None)
    except TypeError as error:
        raise ConfigError(f"{config.shown}: step: is called as step(batch), with one argument: {error}.") from None
    except ValueError:  # built-ins have no signature
        pass
    return step


def _join_process_group() -> None:
    import torch

    on_gpus = torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if on_gpus else "gloo")


def _sharded(dataset: Any, passed: dict[str, Any]) -> dict[str, Any]:
    from torch.utils.data import DistributedSampler

    if "sampler" in passed or "batch_sampler" in passed:
        return passed
    rest = {name: value for name, value in passed.items() if name != "shuffle"}
    return rest | {"sampler": DistributedSampler(dataset, shuffle=passed.get("shuffle", False))}
