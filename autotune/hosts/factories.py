"""The host of a config with `dataset` and `step`: it builds them, and runs the built-in loop for the driver."""

import dataclasses
import inspect
import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from autotune.config.errors import ConfigError
from autotune.config.knobs import THREAD_KNOBS
from autotune.config.settings import Settings, with_knobs
from autotune.config.train_config import Config, load_config
from autotune.hosts.channel import DriverConnection, RankChannel
from autotune.hosts.local_runner import LocalRunner
from autotune.hosts.messages import HostSetup
from autotune.loading.batches import length_of
from autotune.loading.boosts import set_cache_limit
from autotune.loading.building import accepted_knobs, build_dataset, configured_loader, loader_factory
from autotune.loading.engines import engine_for, template_of
from autotune.loading.generators import global_generators
from autotune.measure.failures import failure_from
from autotune.measure.feed import FeedContext
from autotune.measure.records import Request
from autotune.measure.timeline import Meter
from autotune.safety.seeding import seed_with

_EMPTY = "dataset: is empty. Check the path or the filter that it uses."


def main(*, distributed: bool) -> None:
    """Set the workload up, and answer the driver's requests until the host is ended."""
    # A training script imports torch at its top, so its forkserver has it, and its workers need not import it.
    multiprocessing.set_forkserver_preload(["__main__", __name__])
    connection, meter, where = DriverConnection(), Meter(), "setup"
    try:
        config = load_config(connection.launch.config).with_choices(connection.setup.combination)
        set_cache_limit(config.cache_limit)
        with meter.watching():
            context = FeedContext(meter, connection.heartbeat, loading=connection.loading)
            runner = build_runner(config, connection.setup, context, connection.set_phase, distributed)
            if (workload := runner.start()).epoch_samples == 0:
                raise ConfigError(f"{config.display_path}: {_EMPTY}")
            channel, where = RankChannel(connection), "step"
            channel.post(workload)
            while True:
                _serve(config, runner, channel)
    except BaseException as error:
        connection.fail(failure_from(error, where))


def _serve(config: Config, runner: LocalRunner, channel: RankChannel) -> None:
    """Answer one request."""
    while (request := channel.next(idle=runner.group.idle)) is None:
        runner.step_once()
    assert isinstance(request, Request)
    record = runner.run(request)
    if record.failure and record.failure.kind == "config":
        raise ConfigError(
            f"{config.display_path}: dataset: {record.failure.message.removeprefix(config.display_path + ': ')}"
        )
    channel.turns = runner.steps
    channel.post(record)
    if channel.world == 1:
        runner.close()


def build_runner(
    config: Config,
    setup: HostSetup,
    context: FeedContext,
    set_phase: Callable[[str], None],
    distributed: bool,
) -> LocalRunner:
    """Build the config's dataset, loader and step, and return a runner for them."""
    torch.manual_seed(setup.seed)
    seed_for_choices(config, setup.seed)
    if distributed:
        _join_process_group()
    dataset = build_dataset(config)
    _check_dataset(config, dataset)
    torch.manual_seed(setup.seed + setup.samples_read)
    # A sampler is built once, and is the same for every trial.
    passed = config.build_arguments(dataset, set())
    if distributed and not isinstance(dataset, IterableDataset):
        passed = _sharded(dataset, passed)
    factory = loader_factory(config)

    def build(settings: Settings) -> Any:
        return configured_loader(config, dataset, settings, passed, loader_cls=factory)

    template = template_of(build, with_knobs(Settings(), **config.baseline | config.fixed))
    if template is None:
        raise ConfigError(f"{config.display_path}: loader._target_: gives no DataLoader, nor an object that holds one.")
    if not template.num_workers and (method := passed.get("multiprocessing_context")):
        engine_for(template).set_start_method(template, method)  # for the checks and the watchdog
    tunable = accepted_knobs(factory) | set(THREAD_KNOBS)
    if "batch_sampler" in passed or template.batch_sampler is None:
        tunable.discard("batch_size")
    context = dataclasses.replace(context, counter=sample_counter(config), samples_read=setup.samples_read)
    given = stated_knobs(config)
    return LocalRunner(template, _step(config), context, build=build, tunable=tunable, given=given, set_phase=set_phase)


def seed_for_choices(config: Config, seed: int) -> None:
    """Seed the global generators if there are choices, so that a random split is the same in each host."""
    if config.choices:
        for generator in global_generators():
            seed_with(generator, (seed + int(os.environ.get("RANK", 0))).to_bytes(8, "big"))


def stated_knobs(config: Config) -> dict[str, Any]:
    """Return the knobs of the baseline that only the config can say, as a loader does not show them."""
    unseen = (*THREAD_KNOBS, "batch_size") if config.has_placeholder("batch_size") else THREAD_KNOBS
    return {knob: value for knob, value in config.baseline.items() if knob in unseen} | config.fixed


def sample_counter(config: Config) -> Any:
    """Return the config's `count_samples` function, if it has one."""
    return config.count_samples and config.build("count_samples", config.count_samples, call=False)


def _check_dataset(config: Config, dataset: Any) -> None:
    """Raise ConfigError if the config's `dataset` did not give a usable dataset."""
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
        problem = _EMPTY
    if problem:
        raise ConfigError(f"{config.display_path}: {problem}")


def _step(config: Config) -> Callable[[Any], object]:
    """Return the function to call for each batch."""
    if config.step_kind == "sleep":
        return lambda batch: time.sleep(config.step / 1000)
    if config.step_kind == "none":
        return lambda batch: None
    step: Callable[[Any], object] = config.build("step", config.step)
    if not callable(step):
        raise ConfigError(
            f"{config.display_path}: step: must return a function step(batch), not {type(step).__name__}."
        )
    try:
        inspect.signature(step).bind(None)
    except TypeError as error:
        raise ConfigError(
            f"{config.display_path}: step: is called as step(batch), with one argument: {error}."
        ) from None
    except ValueError:  # built-ins have no signature
        pass
    return step


def _join_process_group() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if on_gpus else "gloo")


def _sharded(dataset: Any, passed: dict[str, Any]) -> dict[str, Any]:
    """Add a DistributedSampler to the loader's arguments, unless they have a sampler."""
    if "sampler" in passed or "batch_sampler" in passed:
        return passed
    rest = {name: value for name, value in passed.items() if name != "shuffle"}
    return rest | {"sampler": DistributedSampler(dataset, shuffle=passed.get("shuffle", False))}
