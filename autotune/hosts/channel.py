"""A rank's connection to its node's driver, apart from anything that the user's code prints."""

import dataclasses
import faulthandler
import itertools
import multiprocessing
import os
import pickle
import queue
import statistics
import threading
import time
from multiprocessing.connection import Client
from typing import Any, NoReturn

import torch.distributed as dist

from autotune.config.environment import launch_info
from autotune.hosts.handler import merge_checks
from autotune.hosts.messages import Finish, HostSetup, Relaunch, SelectLoaders
from autotune.loading.torch_internals import job_store
from autotune.measure.failures import failure_from
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import Failure, Record, Request, Resources, Workload
from autotune.measure.usage import resources
from autotune.profiles import machine


class DriverConnection:
    def __init__(self) -> None:
        self.orders = orders = launch_info()
        self.workspace, self._sending = Heartbeat(orders.folder), threading.Lock()
        self._connection = Client(orders.address, authkey=bytes.fromhex(orders.key))
        self.start: HostSetup = self.receive()
        # Workers that are killed leave their sockets behind: put those where the keeper cleans up.
        multiprocessing.current_process()._config["tempdir"] = orders.folder  # type: ignore[attr-defined]
        faulthandler.enable(2)
        self.workspace.report_stacks()

    def send(self, topic: str, content: Any = None) -> None:
        with self._sending:
            self._connection.send((topic, content))

    def receive(self) -> Any:
        return self._connection.recv()

    def tell(self, phase: str) -> None:
        self.send("phase", phase)

    def fail(self, failure: Failure) -> NoReturn:
        """Report what this host cannot go on after, and wait to be ended. Raising would run the script's handlers."""
        self.send("failure", failure)
        time.sleep(60)
        os._exit(1)


NO_LOADER = Failure("error", "the script trains without iterating a torch DataLoader", where="setup")
_POLL_SECONDS = 0.005
_LAST_WORD_SECONDS = 2.0

Message = Request | SelectLoaders


def process_group_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class RankChannel:
    def __init__(self, link: DriverConnection) -> None:
        self._link, self.world = link, process_group_size()
        self._rank = dist.get_rank() if self.world > 1 else 0
        self._store = job_store() if self.world > 1 else None
        self._gatherings = itertools.count()
        self._answers: queue.SimpleQueue[Workload | Record | None] = queue.SimpleQueue()
        self._heard: queue.SimpleQueue[tuple[Message, int]] = queue.SimpleQueue()
        self._next: tuple[Message, int] | None = None
        self._lock, self._all_answered, self._reported = threading.Lock(), False, threading.Event()
        self._reads, self._readers, self._focus = True, 1, link.start.focus
        self.turns = 0  # how often the loop has been served. All ranks take up a request at the same count
        self.threads: int | None = None  # of the last timed request
        if self.world > 1:
            threading.Thread(target=self._converse, daemon=True).start()
        else:
            self._meet()

    def post(self, answer: Workload | Record) -> None:
        if isinstance(answer, Record) and answer.failure and (answer.failure.kind != "error" or self.world > 1):
            self._link.fail(answer.failure)  # this process cannot be trusted, or the other ranks wait for its step
        self._reported.clear()
        if self.world > 1:
            self._answers.put(answer)
        else:
            self._report(answer)

    def sit_out(self) -> None:
        """This rank reads no loader, as when another hands it its batches."""
        self._reads = False
        self._answers.put(None)

    def next(self, *, idle: bool) -> Message | None:
        """The next message, or None if the loop must first be served once more. An `idle` rank has nothing to serve."""
        if self.world == 1:
            return self._hear()[0]
        with self._lock:
            if not (idle or self._all_answered):
                self.turns += 1
                return None
        message, start = self._next = self._next or self._heard.get()
        if self.turns < start:
            self.turns += 1
            return None
        self._next, self._all_answered = None, False
        return message

    def flush(self) -> None:
        """Give the last answer time to reach the driver, as the process is ending."""
        self._reported.wait(_LAST_WORD_SECONDS)

    def _converse(self) -> None:
        try:
            self._meet()
            while True:
                self._report(self._answers.get())
                heard = self._hear()
                self._heard.put(heard) if self._reads else self._answers.put(None)
        except Exception as error:
            time.sleep(_LAST_WORD_SECONDS)  # most likely another rank has gone, and its own reason comes first
            lost = isinstance(error, dist.DistError)
            self._link.fail(Failure("ended", "another rank has ended") if lost else failure_from(error, "load"))

    def _gather(self, value: Any) -> list[Any]:
        if self._store is None:
            return [value]
        number = next(self._gatherings)
        keys = [f"autotune/{number}/{rank}" for rank in range(self.world)]
        self._store.set(keys[self._rank], pickle.dumps(value))
        while not self._store.check(keys):  # waiting inside the store would hold it against the script
            time.sleep(_POLL_SECONDS)
        return [pickle.loads(self._store.get(key)) for key in keys]

    def _meet(self) -> None:
        orders = self._link.orders
        nodes, leading, sizes = zip(*self._gather((orders.key, self._link.start.leads, orders.batch_size)), strict=True)
        self._leader = next((rank for rank, leads in enumerate(leading) if leads), 0)
        self._nodes, self._sizes = len(set(nodes)), set(sizes)
        # Where srun starts a search for each GPU, a node has several drivers.
        self._ranks_here = max(nodes.count(orders.key), machine.slurm_tasks() or 1)
        self._speaks, self._leads = nodes.index(orders.key) == self._rank, nodes[self._leader] == orders.key

    def _tell(self, topic: str, content: Any) -> None:
        if self._speaks:
            self._link.send(topic, content)

    def _report(self, answer: Workload | Record | None) -> None:
        answers = list(filter(None, self._gather(answer)))
        with self._lock:
            self._all_answered = True
        if not answers:
            self._link.fail(NO_LOADER)
        if isinstance(answers[0], Workload):
            workload = self._merged_workload(answers)
            assert workload.stage
            focus = dataclasses.replace(self._focus or SelectLoaders(workload.stage), stage=workload.stage)
            self._tell("hello", (workload, focus, self._leads, self._sizes))
        else:
            self._tell("record", _merge_records(answers, self._ranks_here))
        self._reported.set()

    def _merged_workload(self, workloads: list[Workload]) -> Workload:
        own, stage, self._readers = resources(self._ranks_here), workloads[0].stage, len(workloads)
        assert stage
        return dataclasses.replace(
            workloads[0],
            machine=machine.detect(self._ranks_here),
            resources=_smallest_resources(own, self._gather(own)),
            world=self._readers,
            nodes=self._nodes,
            can_pin=all(each.can_pin for each in workloads),
            traced=any(each.traced for each in workloads),
            stage=stage if self._readers == self.world else dataclasses.replace(stage, skip=None),
        )

    def _hear(self) -> tuple[Message, int]:
        while True:
            heard = self._gather((self._link.receive() if self._rank == self._leader else None, self.turns))
            message = heard[self._leader][0]
            if isinstance(message, Finish | Relaunch):
                self._pass_on(message)
                continue
            if isinstance(message, SelectLoaders):
                self._focus = message
            else:
                message = dataclasses.replace(message, rival=message.rival / self._readers)
                if message.kind in ("probe", "trial", "survey"):
                    self.threads = message.settings.intra_op_threads
            return message, max(turns for _, turns in heard)

    def _pass_on(self, message: Finish | Relaunch) -> None:
        topic = "finished" if isinstance(message, Finish) else "relaunch"
        # The leader's driver hears last, since it then ends the job.
        if not self._leads:
            self._tell(topic, message)
        self._gather(None)
        if self._leads:
            self._tell(topic, message)


_SUMS = ("samples_per_sec", "steady_per_sec")
_MEANS = ("data_wait", "start_share", "step_seconds", "cpu_cores", "host_cores", "other_cores", "gpu_busy")
_PEAKS = ("error", "epoch_start", "memory", "gpu_memory", "gpu_memory_share", "batch_bytes", "shared_bytes")


def _smallest_resources(own: Resources, nodes: list[Resources]) -> Resources:
    """This node's resources, cut to the smallest node's: one setting has to fit on all."""

    def least(name: str, per_rank: bool) -> Any:
        known = [(getattr(node, name), node.ranks) for node in nodes if getattr(node, name) is not None]
        return min((value * own.ranks // ranks if per_rank else value for value, ranks in known), default=None)

    limits: dict[str, Any] = {name: least(name, False) for name in ("cpus_per_rank", "open_files")}
    limits |= {name: least(name, True) for name in ("memory_free", "shared_memory_free")}
    return dataclasses.replace(own, **limits)


def _merge_records(records: list[Record], ranks_here: int) -> Record:
    """The job's total rate, its mean shares, and any rank's objection to the data."""
    holds = tuple(dict.fromkeys(hold for each in records for hold in each.holds))
    record = dataclasses.replace(records[0], traced=any(each.traced for each in records), holds=holds)
    if checks := [each.check for each in records if each.check]:
        return dataclasses.replace(record, check=merge_checks(checks))
    measurements = [each.measurement for each in records if each.measurement]
    if not record.measurement or len(records) == 1:
        return record
    merged: dict[str, Any] = {}
    for names, merge in ((_SUMS, sum), (_MEANS, statistics.fmean), (_PEAKS, max)):
        for name in names:
            if known := [getattr(each, name) for each in measurements if getattr(each, name) is not None]:
                merged[name] = merge(known)
    # Each rank took its neighbours for other programs.
    merged["other_cores"] = max(0.0, merged["other_cores"] - (ranks_here - 1) * merged["cpu_cores"]) / ranks_here
    return dataclasses.replace(record, measurement=dataclasses.replace(record.measurement, **merged))
