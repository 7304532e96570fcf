"""A discrete-event simulation of a DataLoader on a machine. It shares no formula with the search's model.

Workers and the training loop are coroutines that ask for CPU, storage or a sleep. Tasks share the cores
and the disk's bandwidth equally. One rank is simulated, with its share of a node whose ranks are alike.
"""

import dataclasses
import heapq
import itertools
import math
import random
from collections.abc import Generator, Iterator
from typing import Any

from autotune.config.settings import Settings

Task = Generator[tuple[Any, ...], None, None]


@dataclasses.dataclass(frozen=True)
class World:
    """Times are seconds, and per sample unless they say otherwise."""

    cores: int = 16
    ranks: int = 1
    cpu: float = 0.002
    latency: float = 0.0
    disk_rate: float = math.inf  # samples/s of the node
    jitter: float = 0.1  # of a batch's load time
    stall_chance: float = 0.0
    stall: float = 0.0
    worker_start: float = 0.0
    pools: bool = False  # each worker's BLAS threads spin
    step_fixed: float = 0.02  # per batch
    step_sample: float = 0.0
    launch_cpu: float = 0.0  # per batch
    copy: float = 0.0  # from unpinned memory to the GPU
    handover: float = 0.0003  # per batch
    epoch: int = 1_000_000
    sample_bytes: int = 150_000
    gpu_samples: float = math.inf  # the largest batch that fits
    drift: float = 0.0  # how much the CPUs' speed differs from run to run
    burst: int = 1  # batches that the loop fetches before it steps through them
    thread_gain: float = 0.0  # the share of loading that a worker's threads do side by side
    others: float = 0.0  # processes of other programs, which each want a core, on the node
    others_period: float = math.inf  # in which they run for half the time. Infinite if they always run


class _Shared:
    """A resource that its users share equally, each getting at most `most` of it."""

    def __init__(self, capacity: float, most: float) -> None:
        self.capacity, self.most = capacity, most
        self.served = self.used = self.used_by_others = 0.0
        self.others, self.efficiency = 0.0, 1.0
        self.users: list[tuple[float, int, Task]] = []

    def share(self) -> float:
        return min(self.most, self.capacity / max(1e-9, len(self.users) + self.others))

    def next_done(self) -> float:
        return max(0.0, self.users[0][0] - self.served) / self.share() / self.efficiency if self.users else math.inf

    def advance(self, seconds: float) -> None:
        self.served += self.share() * self.efficiency * seconds * bool(self.users)
        self.used += self.share() * seconds * len(self.users)
        self.used_by_others += self.share() * seconds * self.others


class Simulation:
    def __init__(
        self, world: World, settings: Settings, generator: random.Random, slowness: float = 1.0, began: float = 0.0
    ) -> None:
        self.world, self.settings, self._random = world, settings, generator
        self.now, self.size = 0.0, settings.batch_size or 1
        self.batches = max(1, world.epoch // self.size)
        self._slowness = slowness
        self.cpu = _Shared(world.cores / world.ranks, 1.0)
        self._disk = _Shared(min(1e12, world.disk_rate / world.ranks), 1e12)
        self._sleepers: list[tuple[float, int, Task]] = []
        self._waiting: dict[Any, Task] = {}
        self._posted: set[Any] = set()
        self._runnable: list[Task] = []
        self._order = itertools.count()
        self.loads: list[tuple[int, float, float]] = []  # worker, CPU seconds, blocked seconds
        self.host_cpu = 0.0
        if world.others:
            self._resume(self._other_programs(began))

    def _other_programs(self, began: float) -> Task:
        """They take their share of the cores, and slow the rest through the caches."""
        half = self.world.others_period / 2
        for turn in itertools.count(int(began // half)):
            is_on = turn % 2 == 0
            self.cpu.others, self.cpu.efficiency = is_on * self.world.others / self.world.ranks, 0.8 if is_on else 1.0
            yield "sleep", max(0.0, (turn + 1) * half - began - self.now)

    def _post(self, message: Any) -> None:
        if message in self._waiting:
            self._runnable.append(self._waiting.pop(message))
        else:
            self._posted.add(message)

    def _resume(self, task: Task) -> None:
        for kind, amount in task:
            if kind == "await":
                if amount in self._posted:
                    self._posted.remove(amount)
                    continue
                self._waiting[amount] = task
            elif kind == "sleep":
                heapq.heappush(self._sleepers, (self.now + amount, next(self._order), task))
            else:
                resource = self.cpu if kind == "cpu" else self._disk
                heapq.heappush(resource.users, (resource.served + amount, next(self._order), task))
            return

    def _advance(self) -> None:
        """Run to the next event."""
        while self._runnable:
            self._resume(self._runnable.pop())
        waking = self._sleepers[0][0] - self.now if self._sleepers else math.inf
        choices = [(waking, self._sleepers)] + [(each.next_done(), each.users) for each in (self.cpu, self._disk)]
        seconds, queue = min(choices, key=lambda choice: choice[0])
        self.cpu.advance(seconds)
        self._disk.advance(seconds)
        self.now += seconds
        self._runnable.append(heapq.heappop(queue)[2])

    def _load(self, worker: int) -> Task:
        world, began = self.world, self.now
        luck = self._random.lognormvariate(-(world.jitter**2) / 2, world.jitter)
        stalled = self._random.random() < world.stall_chance * self.size
        yield "sleep", self.size * world.latency * luck + world.stall * stalled
        if world.disk_rate < math.inf:
            yield "disk", self.size
        blocked, work = self.now - began, self.size * world.cpu * luck * self._slowness
        if world.pools:
            work *= 1 + 0.5 * math.log2(self.settings.worker_threads or 1)
        yield "cpu", work * (1 - world.thread_gain * (1 - 1 / (self.settings.worker_threads or 1)))
        self.loads.append((worker, work, blocked))

    def _worker(self, epoch: int, worker: int, fresh: bool) -> Task:
        yield "sleep", self.world.worker_start * fresh
        for batch in range(worker, self.batches, self.settings.num_workers):
            yield "await", ("asked", epoch, batch)
            yield from self._load(worker)
            self._post(("ready", epoch, batch))

    def step(self) -> float:
        world = self.world
        return world.step_fixed + self.size * (world.step_sample + world.copy * (not self.settings.pin_memory))

    def _loop(self, events: list[tuple[str, float]]) -> Task:
        world, workers = self.world, self.settings.num_workers
        ahead = workers * (self.settings.prefetch_factor or 0)
        fresh = not self.settings.persistent_workers
        for epoch in itertools.count():
            for worker in range(workers):
                yield "cpu", 0.005 * fresh  # a fork
                self._runnable.append(self._worker(epoch, worker, fresh))
            for batch in range(ahead):
                self._post(("asked", epoch, batch))
            for batch in range(self.batches):
                if workers:
                    yield "await", ("ready", epoch, batch)
                    yield "cpu", world.handover
                    self._post(("asked", epoch, batch + ahead))
                else:
                    yield from self._load(0)
                events.append(("got", self.now))
                steps = world.burst * ((batch + 1) % world.burst == 0)
                yield "cpu", steps * world.launch_cpu
                yield "sleep", steps * (self.step() - world.launch_cpu)
                self.host_cpu += world.launch_cpu + world.handover
                events.append(("done", self.now))
            events.append(("epoch", self.now))

    def events(self) -> Iterator[tuple[str, float]]:
        """Without end: when the loop got a batch, when it was done with it, and when an epoch ended."""
        pending: list[tuple[str, float]] = []
        self._runnable.append(self._loop(pending))
        while True:
            self._advance()
            yield from pending
            pending.clear()


def true_rate(world: World, settings: Settings, seed: int = 0) -> float:
    """The job's samples/s over a real epoch, from a long run without drift."""
    simulation = Simulation(world, settings, random.Random(seed))
    workers = max(1, settings.num_workers)
    warm, span = 2 * workers, workers * math.ceil(max(30 * workers, 6000 if world.stall else 1000) / workers)
    done = []
    for kind, at in simulation.events():
        if kind == "epoch":
            return world.ranks * simulation.batches * simulation.size / at
        done += [at] * (kind == "done")
        if len(done) > warm + span:
            break
    rest = (simulation.batches - len(done)) * (done[-1] - done[warm]) / span
    return world.ranks * simulation.batches * simulation.size / (done[-1] + rest)
