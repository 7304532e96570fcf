"""The host's side of the conversation: requests from the leading driver to every rank, and their answers back.

The ranks talk on a thread of their own, through the job's store, so they use none of the script's collectives. A rank
that has answered goes on feeding its loop until all have, as the others may need its steps to finish theirs.
"""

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
from autotune.hosts.messages import Finish, HostSetup, Relaunch, SelectLoaders
from autotune.loading.torch_internals import job_store
from autotune.measure.failures import failure_from
from autotune.measure.heartbeat import Heartbeat, LoadingFlag
from autotune.measure.records import Failure, Record, Request, Resources, Workload
from autotune.measure.usage import resources
from autotune.profiles import machine
from autotune.profiles.machine import process_group
from autotune.safety.checks.checker import merge_checks


class DriverConnection:
    """A rank's socket to its node's driver. Nothing that the user's code prints can get into it."""

    def __init__(self) -> None:
        self.launch = launch = launch_info()
        self.heartbeat, self._sending = Heartbeat(launch.folder), threading.Lock()
        self.loading = LoadingFlag(launch.folder)
        self._connection = Client(launch.address, authkey=bytes.fromhex(launch.key))
        self.setup: HostSetup = self.receive()
        # Workers that are killed leave their sockets behind: put those where the supervisor cleans up.
        multiprocessing.current_process()._config["tempdir"] = launch.folder  # type: ignore[attr-defined]
        faulthandler.enable(2)
        self.heartbeat.report_stacks()

    def send(self, topic: str, content: Any = None) -> None:
        with self._sending:
            self._connection.send((topic, content))

    def receive(self) -> Any:
        return self._connection.recv()

    def set_phase(self, phase: str) -> None:
        """Tell the driver's watchdog what the host is doing."""
        self.send("phase", phase)

    def fail(self, failure: Failure) -> NoReturn:
        """Report a failure that this host cannot survive, and wait to be ended.

        Raising would run the script's handlers.
        """
        self.send("failure", failure)
        time.sleep(60)
        os._exit(1)


NO_LOADER = Failure(
    "error",
    "the script trains without iterating a torch DataLoader, so there are no settings to search. To learn why it is "
    "slow, wrap what gives it its batches in autotune.watch()",
    where="setup",
)
_POLL_SECONDS = 0.005
_LAST_ANSWER_SECONDS = 2.0

Message = Request | SelectLoaders


class RankChannel:
    """Makes the ranks of a job act as one host: all get each message, and the driver gets one merged answer."""

    def __init__(self, connection: DriverConnection) -> None:
        self._connection, self.world = connection, dist.get_world_size() if process_group() else 1
        self._rank = dist.get_rank() if self.world > 1 else 0
        self._store = job_store() if self.world > 1 else None
        self._gatherings = itertools.count()
        self._answers: queue.SimpleQueue[Workload | Record | None] = queue.SimpleQueue()
        self._messages: queue.SimpleQueue[tuple[Message, int]] = queue.SimpleQueue()
        self._next: tuple[Message, int] | None = None
        self._lock, self._all_answered, self._reported = threading.Lock(), False, threading.Event()
        self._reads, self._readers, self._selection = True, 1, connection.setup.selection
        self.turns = 0  # how often the loop has been served. All ranks take up a request at the same count
        self.threads: int | None = None  # of the last timed request
        if self.world > 1:
            threading.Thread(target=self._talk, daemon=True).start()
        else:
            self._introduce_ranks()

    def post(self, answer: Workload | Record) -> None:
        """Give this rank's answer to the last message."""
        if isinstance(answer, Record) and answer.failure and (answer.failure.kind != "error" or self.world > 1):
            self._connection.fail(
                answer.failure
            )  # this process cannot be trusted, or the other ranks wait for its step
        self._reported.clear()
        if self.world > 1:
            self._answers.put(answer)
        else:
            self._report(answer)

    def sit_out(self) -> None:
        """Say that this rank reads no loader, as when another rank hands it its batches."""
        self._reads = False
        self._answers.put(None)

    def next(self, *, idle: bool) -> Message | None:
        """Return the next message, or None if the loop must first get one more batch. An `idle` rank just waits."""
        if self.world == 1:
            return self._receive_message()[0]
        with self._lock:
            if not (idle or self._all_answered):
                self.turns += 1
                return None
        message, start = self._next = self._next or self._messages.get()
        if self.turns < start:
            self.turns += 1
            return None
        self._next, self._all_answered = None, False
        return message

    def flush(self) -> None:
        """Give the last answer time to reach the driver, as the process is ending."""
        self._reported.wait(_LAST_ANSWER_SECONDS)

    def _talk(self) -> None:
        """Pass answers and messages between the ranks and the driver, for the life of the process."""
        try:
            self._introduce_ranks()
            while True:
                self._report(self._answers.get())
                received = self._receive_message()
                if self._reads:
                    self._messages.put(received)
                else:
                    self._answers.put(None)
        except Exception as error:
            time.sleep(_LAST_ANSWER_SECONDS)  # most likely another rank has gone, and its own reason comes first
            lost = isinstance(error, dist.DistError)
            self._connection.fail(Failure("ended", "another rank has ended") if lost else failure_from(error, "load"))

    def _gather(self, value: Any) -> list[Any]:
        """Exchange a value with all ranks, and return theirs in rank order."""
        if self._store is None:
            return [value]
        number = next(self._gatherings)
        keys = [f"autotune/{number}/{rank}" for rank in range(self.world)]
        self._store.set(keys[self._rank], pickle.dumps(value))
        while not self._store.check(keys):  # waiting inside the store would hold it against the script
            time.sleep(_POLL_SECONDS)
        return [pickle.loads(self._store.get(key)) for key in keys]

    def _introduce_ranks(self) -> None:
        """Work out which node leads, and which rank of each node speaks to its driver."""
        launch = self._connection.launch
        nodes, leading, sizes = zip(
            *self._gather((launch.key, self._connection.setup.leads, launch.batch_size)), strict=True
        )
        self._leader = next((rank for rank, leads in enumerate(leading) if leads), 0)
        self._nodes, self._sizes = len(set(nodes)), set(sizes)
        # Where srun starts a search for each GPU, a node has several drivers.
        self._ranks_here = max(nodes.count(launch.key), machine.slurm_tasks() or 1)
        self._speaks, self._leads = nodes.index(launch.key) == self._rank, nodes[self._leader] == launch.key

    def _send_to_driver(self, topic: str, content: Any) -> None:
        if self._speaks:
            self._connection.send(topic, content)

    def _report(self, answer: Workload | Record | None) -> None:
        """Wait for all ranks' answers, and send them to the driver as one."""
        answers = list(filter(None, self._gather(answer)))
        with self._lock:
            self._all_answered = True
        if not answers:
            self._connection.fail(NO_LOADER)
        if isinstance(answers[0], Workload):
            workload = self._merged_workload(answers)
            assert workload.loader_group
            selection = dataclasses.replace(
                self._selection or SelectLoaders(workload.loader_group), loader_group=workload.loader_group
            )
            self._send_to_driver("hello", (workload, selection, self._leads, self._sizes))
        else:
            self._send_to_driver("record", _merge_records(answers, self._ranks_here))
        self._reported.set()

    def _merged_workload(self, workloads: list[Workload]) -> Workload:
        """Describe the job as one workload, from each rank's description of its own."""
        own, loader_group, self._readers = resources(self._ranks_here), workloads[0].loader_group, len(workloads)
        here = machine.detect(self._ranks_here)
        assert loader_group
        return dataclasses.replace(
            workloads[0],
            machine=dataclasses.replace(here, gpu=None) if workloads[0].unusable_gpu else here,
            resources=_smallest_resources(own, self._gather(own)),
            world=self._readers,
            nodes=self._nodes,
            can_pin=all(each.can_pin for each in workloads),
            has_loading_state=any(each.has_loading_state for each in workloads),
            loader_group=loader_group if self._readers == self.world else dataclasses.replace(loader_group, skip=None),
        )

    def _receive_message(self) -> tuple[Message, int]:
        """Wait for the leading driver's next message. Returns it with the turn at which all ranks take it up."""
        while True:
            received = self._gather((self._connection.receive() if self._rank == self._leader else None, self.turns))
            message = received[self._leader][0]
            if isinstance(message, Finish | Relaunch):
                self._pass_on(message)
                continue
            if isinstance(message, SelectLoaders):
                self._selection = message
            else:
                message = dataclasses.replace(message, best_rate=message.best_rate / self._readers)
                if message.kind in ("probe", "trial", "survey"):
                    self.threads = message.settings.intra_op_threads
            return message, max(turns for _, turns in received)

    def _pass_on(self, message: Finish | Relaunch) -> None:
        """Forward a message to the drivers of all nodes."""
        topic = "finished" if isinstance(message, Finish) else "relaunch"
        # The leader's driver hears last, since it then ends the job.
        if not self._leads:
            self._send_to_driver(topic, message)
        self._gather(None)
        if self._leads:
            self._send_to_driver(topic, message)


_SUMS = ("samples_per_sec", "steady_per_sec")
_MEANS = ("data_wait", "start_share", "step_seconds", "cpu_cores", "host_cores", "other_cores", "gpu_busy")
_PEAKS = ("error", "epoch_start", "memory", "gpu_memory", "gpu_memory_share", "batch_bytes", "shared_bytes")


def _smallest_resources(own: Resources, nodes: list[Resources]) -> Resources:
    """Return this node's resources, cut to the smallest node's, as one setting has to fit on all."""

    def least(name: str, per_rank: bool) -> Any:
        known = [(getattr(node, name), node.ranks) for node in nodes if getattr(node, name) is not None]
        return min((value * own.ranks // ranks if per_rank else value for value, ranks in known), default=None)

    limits: dict[str, Any] = {name: least(name, False) for name in ("cpus_per_rank", "open_files")}
    limits |= {name: least(name, True) for name in ("memory_free", "shared_memory_free")}
    return dataclasses.replace(own, **limits)


def _merge_records(records: list[Record], ranks_here: int) -> Record:
    """Merge the ranks' records: the job's total rate, its mean shares, and any rank's objection to the data."""
    constraints = tuple(dict.fromkeys(constraint for each in records for constraint in each.constraints))
    record = dataclasses.replace(
        records[0], has_loading_state=any(each.has_loading_state for each in records), constraints=constraints
    )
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
