"""The feed: an endless iterator of batches that runs the driver's requests underneath a training loop."""

import dataclasses
import os
import time
from collections.abc import Generator, Iterator
from typing import Any

import torch

from autotune import machine
from autotune.building import settings_of
from autotune.config import Config
from autotune.errors import ConfigError
from autotune.lookup import TRIAL_BATCH_SIZE
from autotune.settings import changed
from autotune.threads import inherited_worker_threads, own_init
from autotune.trial import state
from autotune.trial.check.checker import Checker
from autotune.trial.link import Link, failure_from, orders, pulse
from autotune.trial.messages import Finish, Record, Relaunch, Request, Workload
from autotune.trial.ranks import Ranks, merged_record, merged_workload
from autotune.trial.sampling import length_of
from autotune.trial.source import Source
from autotune.trial.timing import Timer
from autotune.trial.usage import resources

EMPTY = "dataset: is empty. Check the path or the filter that it uses."


class Feed:
    def __init__(
        self,
        config: Config,
        link: Link,
        source: Source,
        tunable: set[str],
        traced: bool = False,
        **facts: Any,
    ) -> None:
        self._config, self._link, self._source, self._traced = config, link, source, traced
        self._tunable, self._facts = tunable, facts
        self._ranks = Ranks()
        self.timer = Timer(source, link, self._ranks, config.shown)
        self._checker = Checker(source)

    def batches(self) -> Iterator[Any]:
        """Never ends: the driver ends the process."""
        leader = self._meet()
        while True:
            message = self._ranks.gather(self._link.receive() if self._ranks.rank == leader else None)[leader]
            if isinstance(message, Finish | Relaunch):
                self._pass_on(message)
                continue
            record = yield from self._answer(message)
            merged = merged_record(self._ranks.gather(record), self._ranks_here)
            self._tell("fed", self.timer.fed)
            self._tell("record", merged)

    def _tell(self, topic: str, content: Any) -> None:
        if self._speaks:
            self._link.send(topic, content)

    def _pass_on(self, message: Finish | Relaunch) -> None:
        topic, content = (
            ("finished", message.outcome) if isinstance(message, Finish) else ("relaunch", message.batch_size)
        )
        # The leader's driver hears last, since it then ends the job.
        if not self._leads:
            self._tell(topic, content)
        self._ranks.most(0)
        if self._leads:
            self._tell(topic, content)

    def _meet(self) -> int:
        """Introduce the job to each node's driver. Returns the rank that hears the leading one."""
        size = os.environ.get(TRIAL_BATCH_SIZE)
        met = self._ranks.gather((orders().key, orders().leads, self._traced, int(size) if size else None))
        nodes = [node for node, *_ in met]
        leader = next((rank for rank, (_, leads, *_) in enumerate(met) if leads), 0)
        self._ranks_here = nodes.count(orders().key)
        self._speaks = nodes.index(orders().key) == self._ranks.rank
        self._leads = nodes[leader] == orders().key
        own = self._describe(len(set(nodes)))
        workload = merged_workload(own, self._ranks.gather(own))
        self._link.where = "load"
        self._tell("hello", (workload, self._leads, any(each[2] for each in met), {each[3] for each in met}))
        return leader

    def _describe(self, nodes: int) -> Workload:
        loader, config = self._source.template, self._config
        if self.timer.epoch_samples == 0:
            raise ConfigError(f"{config.shown}: {EMPTY}")
        can_pin = torch.cuda.is_available() or torch.xpu.is_available()
        found = settings_of(loader)
        threads = {
            "intra_op_threads": config.baseline.get("intra_op_threads") or torch.get_num_threads(),
            "worker_threads": getattr(loader.worker_init_fn, "threads", None)
            or config.baseline.get("worker_threads")
            or config.baseline.get("intra_op_threads")  # workers inherit the BLAS limit
            or inherited_worker_threads(),
        }
        fixed = {knob: value for knob, value in config.fixed.items() if knob in self._tunable}
        baseline = changed(found, **threads | fixed)
        if config.has_placeholder("batch_size"):
            baseline = changed(baseline, batch_size=(config.baseline | config.fixed)["batch_size"])
        return Workload(
            machine=machine.detect(self._ranks_here),
            resources=resources(self._ranks_here),
            baseline=changed(baseline, pin_memory=baseline.pin_memory and can_pin),
            tunable=tuple(sorted(self._tunable)),
            world=self._ranks.world,
            nodes=nodes,
            stream=self._source.stream,
            epoch_samples=self.timer.epoch_samples,
            has_worker_init=own_init(loader.worker_init_fn) is not None,
            has_set_epoch=bool(state.epoch_owners(loader.dataset)),
            can_pin=can_pin,
            object_bytes=state.object_bytes(loader.dataset),
            loader_items=length_of(loader.dataset),
            **self._facts,
        )

    def _answer(self, request: Request) -> Generator[Any, None, Record]:
        in_process = request.kind in ("probe", "trial") and not request.settings.num_workers
        before = state.trace(self._source.template) if in_process and not self._traced else None
        try:
            if request.kind == "inspect":
                self._link.send("phase", "first sample")
                record = Record(request, reading=self._checker.inspect())
                assert record.reading
                self.timer.epoch_samples = record.reading.epoch_samples or self.timer.epoch_samples
            elif request.kind == "check":
                record = Record(request, check=self._checker.check(request.settings))
            elif request.kind == "epochs":
                record = Record(request, check=self._checker.check_epochs())
            else:
                timed = self.timer.probe if request.kind == "probe" else self.timer.trial
                record = Record(request, measurement=(yield from timed(request)))
        except Exception as error:
            failure = failure_from(error, "load")
            if failure.kind != "error" or self._ranks.world > 1:
                # The other ranks are inside a collective, or this process cannot be trusted.
                self._link.send("failure", failure)
                time.sleep(60)
            record = Record(request, failure=failure)
        if before is not None:
            self._traced = state.trace(self._source.template) != before
        pulse()
        return dataclasses.replace(record, drawn=self._source.drawn, traced=self._traced)
