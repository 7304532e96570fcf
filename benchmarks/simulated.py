"""The real search, with the simulator in the host's place."""

import dataclasses
import itertools
import math
import multiprocessing
import random
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from autotune.config.knobs import KNOBS
from autotune.config.settings import Settings, with_knobs
from autotune.measure.evidence import Evidence, build_space
from autotune.measure.records import (
    DataCheck,
    Failure,
    LoadTimes,
    Measurement,
    Record,
    Request,
    Resources,
    SampleCosts,
    Workload,
)
from autotune.measure.timeline import BATCH, END, START, Event, Timeline
from autotune.measure.window import TrialWindow
from autotune.profiles.machine import Machine
from autotune.search.decision import Decision
from autotune.search.session import Session
from autotune.search.study import Study
from benchmarks.simulator import Simulation, World, true_rate


class SimulatedHost:
    """The CPUs' speed wanders from run to run, and one run in ten is thrown off three times as far."""

    def __init__(self, world: World, seed: int = 0) -> None:
        self.world, self._random = world, random.Random(seed)
        self.now, self._wander = 0.0, 0.0

    def _simulation(self, request: Request) -> Simulation:
        draw = self._random
        self._wander = 0.8 * self._wander + 0.6 * draw.gauss(0, self.world.drift)
        jolt = draw.gauss(0, self.world.drift / 2) * (3 if draw.random() < 0.1 else 1)
        return Simulation(self.world, request.settings, draw, math.exp(self._wander + jolt), self.now)

    def workload(self, baseline: Settings, **resources: Any) -> Workload:
        world = self.world
        share = world.cores / world.ranks
        has = Resources(share, world.ranks, installed_cpus=world.cores, allowed_cpus=world.cores, **resources)
        machine = Machine("simulated", share, None, world.ranks)
        return Workload(
            machine, has, baseline, tuple(KNOBS), world.ranks, epoch_samples=world.epoch, can_pin=world.copy > 0
        )

    def run(self, request: Request, until: float | None = None) -> Record:
        began, record = self.now, self.answer(request)
        self.now += 0.2 if record.measurement else 1.0
        if until is not None and self.now > until:
            self.now = until
            return Record(request, failure=Failure("budget", "the budget ran out"))
        return dataclasses.replace(record, seconds=self.now - began)

    def answer(self, request: Request) -> Record:
        world = self.world
        if request.kind == "inspect":
            blocked = world.latency + world.ranks / world.disk_rate
            return Record(
                request, sample_costs=SampleCosts(world.cpu, blocked, world.cpu, blocked, 0, world.sample_bytes)
            )
        if request.kind in ("check", "epochs", "sizes"):
            return Record(request, check=DataCheck())
        if request.settings.batch_size > world.gpu_samples:
            return Record(request, failure=Failure("gpu_memory", "CUDA out of memory", where="step"))
        return Record(request, measurement=(self._probe if request.kind == "probe" else self._trial)(request))

    def _common(self, simulation: Simulation) -> dict[str, Any]:
        size, loads = simulation.size * self.world.sample_bytes, None
        if simulation.settings.num_workers and simulation.loads:
            rows = np.array(sorted((row[1:] for row in simulation.loads), key=sum))
            cpu, blocked = np.array([group.mean(0) for group in np.array_split(rows, min(256, len(rows)))]).T
            loads = LoadTimes(len(rows), tuple(cpu), tuple(blocked), float(rows[:, 0].mean()))
        return {
            "loads": loads,
            "batch_bytes": size,
            "shared_bytes": size,
            "narrow_bytes": size,
            "handover": self.world.handover,
            "on_gpu": self.world.copy > 0,
            "gpu_memory_share": simulation.size / self.world.gpu_samples,
            "spawn_seconds": 0.005 * simulation.settings.num_workers * (not simulation.settings.persistent_workers),
        }

    def _probe(self, request: Request) -> Measurement:
        simulation = self._simulation(request)
        arrivals = list(itertools.islice((at for kind, at in simulation.events() if kind == "got"), 3))
        step = simulation.step() + self.world.launch_cpu * (1 / simulation.cpu.efficiency - 1)
        rate, busy = self.world.ranks * simulation.size / step, self.world.launch_cpu / step
        return Measurement(
            rate,
            rate,
            0.002,
            simulation.size,
            step,
            epoch_start=arrivals[0],
            host_cores=busy,
            burst=self.world.burst,
            **self._common(simulation),
        )

    def _trial(self, request: Request) -> Measurement:
        world = self.world
        simulation = self._simulation(request)
        line, request = Timeline(["loader"]), dataclasses.replace(request, best_rate=request.best_rate / world.ranks)
        window = TrialWindow(line, request, world.epoch, simulation.batches, world.burst)
        line.read([Event(START, "loader", 0.0, 0.0)])
        due, marks, asked = 1, {0: (0.0, 0.0, 0.0)}, 0.0
        for kind, at in simulation.events():
            if kind == "got":
                line.read([Event(BATCH, "loader", asked, at, simulation.size)])
                continue
            if kind == "epoch":
                line.read([Event(END, "loader", at, at, whole=True), Event(START, "loader", at, at)])
            else:
                line.finish_step(asked := at)
                if window.opens_now():
                    window.opened = len(line.done)
                marks[len(line.done)] = at, simulation.cpu.used, simulation.cpu.used_by_others
            if kind == "epoch" or len(line.done) >= due:
                if not (more := window.remaining()):
                    break
                due = len(line.done) + more
        found = window.measure()
        self.now += simulation.now
        totals = simulation.now, simulation.cpu.used, simulation.cpu.used_by_others
        seconds, cpu, others = np.subtract(totals, marks[window.first_batch])
        return dataclasses.replace(
            found,
            samples_per_sec=world.ranks * found.samples_per_sec,
            steady_per_sec=world.ranks * found.steady_per_sec,
            epoch_start=line.got[0],
            seconds=float(seconds),
            cpu_cores=float(cpu / seconds),
            other_cores=float(others / seconds),
            host_cores=simulation.host_cpu / simulation.now,
            timeline=line.rows(),
            epoch_seconds=world.epoch / found.samples_per_sec,
            **self._common(simulation),
        )


def search(
    host: Any,
    workload: Workload,
    candidates: dict | None = None,
    committed: Settings | None = None,
    budget: float = math.inf,
    study: Study | None = None,
) -> Decision:
    evidence = Evidence(workload, build_space(candidates or {}, workload))
    return session_on(host, evidence, budget, study).search_knobs(evidence, committed)


def session_on(host: Any, evidence: Evidence, limit: float = math.inf, study: Study | None = None) -> Session:
    """Return a session that goes by the simulated host's clock."""
    return Session(host, study or Study(evidence.space, seed=0), limit, limit, clock=lambda: host.now)


def worlds(seed: int) -> Iterator[tuple[str, World, dict]]:
    """Seven kinds of workload on machines of 16 to 256 cores."""
    generator = random.Random(seed)

    def vary(value: float) -> float:
        return value * generator.uniform(0.6, 1.6)

    for cores, ranks in ((16, 1), (32, 2), (64, 8), (128, 4), (256, 8)):
        share = cores / ranks
        kinds = {
            "fed": {"cpu": vary(share * 0.0002), "pools": True},
            "cpu": {"cpu": vary(share * 0.002), "pools": True},
            "latency": {"cpu": vary(0.0005), "latency": vary(0.015)},
            "bandwidth": {"cpu": vary(0.0005), "latency": vary(0.004), "disk_rate": vary(600) * ranks},
            "stalls": {"cpu": vary(0.001), "stall_chance": vary(0.0006), "stall": vary(0.6)},
            "restarts": {"cpu": vary(0.002), "epoch": int(vary(6000)), "worker_start": vary(1.0)},
            "batch": {"cpu": vary(0.0005), "step_sample": vary(0.0004), "gpu_samples": vary(500)},
        }
        for kind, costs in kinds.items():
            world = World(cores, ranks, step_fixed=vary(0.04), launch_cpu=0.004, copy=5e-5, drift=0.03, **costs)
            yield f"{kind}, {cores} cores, {ranks} ranks", world, {"batch_size": None} if kind == "batch" else {}


def guess(world: World) -> Settings:
    """What people start from."""
    return Settings(4, 64, 2, False, False, 1, world.cores if world.ranks == 1 else 1)


def best_rate(world: World, batch_searched: bool) -> float:
    sizes = [size for size in (64, 128, 256, 512) if size <= 0.9 * world.gpu_samples][-1:] if batch_searched else [64]
    counts, depths = (2, 4, 6, 8, 12, 16, 24, 32, 48, 64), (2, 16) if world.stall else (4,)
    start = with_knobs(guess(world), pin_memory=True, persistent_workers=True, worker_threads=1)
    grid = itertools.product(sizes, counts, depths)
    return max(true_rate(world, with_knobs(start, batch_size=b, num_workers=w, prefetch_factor=d)) for b, w, d in grid)


def simulated(seed: int) -> Iterator[str]:
    shares, trials = {}, []
    for name, world, candidates in worlds(seed):
        host = SimulatedHost(world, seed)
        decision = search(host, host.workload(guess(world)), candidates)
        shares[name] = true_rate(world, decision.settings) / best_rate(world, bool(candidates))
        trials.append(len(decision.evidence.search_records))
    worst = min(shares, key=shares.get)
    yield (
        f"seed {seed}, {len(shares)} simulated cases: {statistics.geometric_mean(shares.values()):.3f} of the best; "
        f"{sum(share >= 0.97 for share in shares.values())} reach 0.97; worst {shares[worst]:.3f} ({worst}); "
        f"{statistics.median(trials):g} trials at the median, {max(trials)} at most"
    )


def calibration(seed: int, count: int = 1000) -> Iterator[str]:
    """How often the 95% interval holds the true gain, and how often `faster` is false."""
    with multiprocessing.Pool() as pool:
        rows = pool.map(calibration_run, range(seed * count, (seed + 1) * count), chunksize=10)
    for name, own in (("all", rows), *((kind, [row for row in rows if row[0] == kind]) for kind in _CALIBRATED)):
        covered = [row[1] for row in own if row[1] is not None]
        yield (
            f"{name}: {len(own)} searches, {len(covered)} with an interval, which held the truth in "
            f"{statistics.fmean(covered or [0]):.1%}; {sum(row[2] for row in own)} false claims of `faster`"
        )


_CALIBRATED = ("crowded", "at its best", "few workers", "latency", "stalls")


def calibration_run(seed: int) -> tuple[str, bool | None, bool]:
    """One search on a machine that drifts by up to 8%. Gives its kind, if its interval held, and if it lied."""
    draw, kind = random.Random(seed), _CALIBRATED[seed % len(_CALIBRATED)]
    cores = draw.choice((2, 4, 8))
    costs, workers = {
        "crowded": ({"cpu": draw.uniform(0.0006, 0.002) * cores}, 4 * cores),
        "at its best": ({"cpu": draw.uniform(0.0006, 0.002) * cores}, cores + 1),
        "few workers": ({"cpu": draw.uniform(0.0003, 0.001) * cores}, max(1, cores - 1 - draw.randrange(cores))),
        "latency": ({"cpu": 0.0002, "latency": draw.uniform(0.0005, 0.003)}, draw.randint(1, 6)),
        "stalls": ({"cpu": 0.0005, "stall_chance": draw.uniform(0.0003, 0.001), "stall": 0.2}, draw.randint(2, 6)),
    }[kind]
    world = World(cores, drift=draw.uniform(0.01, 0.08), jitter=draw.uniform(0.05, 0.3), **costs)
    host, baseline = SimulatedHost(world, seed), Settings(workers, 64, 2, False, False, 1, 1)
    decision = search(host, host.workload(baseline))
    if not (decision.confirmation and decision.confirmation.gain):
        return kind, None, False
    truth = true_rate(world, decision.confirmation.candidate) / true_rate(world, baseline)
    gain = decision.confirmation.gain
    return kind, gain.low <= truth <= gain.high, decision.verdict == "faster" and truth <= 1.005


def simulator_check(seed: int) -> Iterator[str]:
    """The simulator against real loaders here. It is given only the cost of loading without workers."""
    import time

    from torch.utils.data import DataLoader

    from benchmarks.cases import cases
    from benchmarks.judge import CORES, Judge

    ratios = []
    for name, counts in (("jpeg", (1, 2, 8)), ("latency", (2, 8, 24)), ("rare-stalls", (2, 8))):
        case = cases(seed)[name]
        costs, judge, size = case.dataset[1], Judge(case, 2.5), case.baseline["batch_size"]
        even = case.but(slow_every=0) if "slow_every" in costs else case
        batches = iter(DataLoader(even.make_dataset(), size, shuffle=True))
        next(batches)
        wall, cpu = time.perf_counter(), time.process_time()
        samples = sum(len(batch[0]) for batch in itertools.islice(batches, 20))
        wall, cpu = (time.perf_counter() - wall) / samples, (time.process_time() - cpu) / samples
        stalls = {"stall_chance": 1 / costs["slow_every"], "stall": costs["slow_ms"] / 1000} if even is not case else {}
        step = case.step[1]["fixed_ms"] / 1000
        world = World(
            CORES, cpu=cpu, latency=max(0.0, wall - cpu), jitter=0.03, step_fixed=step, handover=0.001, **stalls
        )
        picks = [{"num_workers": count, "worker_threads": 1} for count in counts]
        for count, real in zip(counts, judge.interleaved(picks, 2), strict=True):
            ratios.append(true_rate(world, Settings(count, size, 2)) / real)
            yield f"{name}, {count} workers: simulated {ratios[-1]:.2f} times the real {real:.0f} samples/s"
    yield f"median error {statistics.median(abs(ratio - 1) for ratio in ratios):.0%}"
