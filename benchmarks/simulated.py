"""The real search, with the simulator in the host's place."""

import dataclasses
import itertools
import random
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from autotune.machine import Machine
from autotune.search.decision import Decision
from autotune.search.evidence import Evidence
from autotune.search.space import build_space
from autotune.search.study import Study
from autotune.settings import KNOBS, Settings, changed
from autotune.trial.messages import (
    DataCheck,
    Failure,
    Loads,
    Measurement,
    Reading,
    Record,
    Request,
    Resources,
    Workload,
)
from autotune.trial.window import Window
from benchmarks.simulator import Simulation, World, true_rate


class SimulatedHost:
    def __init__(self, world: World, seed: int = 0) -> None:
        self.world, self._random = world, random.Random(seed)

    def workload(self, baseline: Settings, **resources: Any) -> Workload:
        world = self.world
        share = world.cores / world.ranks
        has = Resources(share, world.ranks, installed_cpus=world.cores, allowed_cpus=world.cores, **resources)
        machine = Machine("simulated", share, None, world.ranks)
        return Workload(machine, has, baseline, KNOBS, world.ranks, epoch_samples=world.epoch, can_pin=world.copy > 0)

    def run(self, request: Request) -> Record:
        world = self.world
        if request.kind == "inspect":
            blocked = world.latency + world.ranks / world.disk_rate
            return Record(request, reading=Reading(world.cpu, blocked, world.cpu, blocked, 0, world.sample_bytes))
        if request.kind in ("check", "epochs"):
            return Record(request, check=DataCheck())
        if request.settings.batch_size > world.gpu_samples:
            return Record(request, failure=Failure("gpu_memory", "CUDA out of memory", where="step"))
        return Record(request, measurement=(self._probe if request.kind == "probe" else self._trial)(request))

    def _common(self, simulation: Simulation) -> dict[str, Any]:
        size, loads = simulation.size * self.world.sample_bytes, None
        if simulation.settings.num_workers and simulation.loads:
            rows = np.array(sorted((row[1:] for row in simulation.loads), key=sum))
            cpu, blocked = np.array([group.mean(0) for group in np.array_split(rows, min(256, len(rows)))]).T
            loads = Loads(len(rows), tuple(cpu), tuple(blocked), float(rows[:, 0].mean()))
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
        simulation = Simulation(self.world, request.settings, self._random)
        arrivals = list(itertools.islice((at for kind, at in simulation.events() if kind == "got"), 3))
        step = simulation.step()
        rate, busy = self.world.ranks * simulation.size / step, self.world.launch_cpu / step
        return Measurement(
            rate,
            rate,
            0.002,
            simulation.size,
            step,
            epoch_start=arrivals[0],
            host_cores=busy,
            **self._common(simulation),
        )

    def _trial(self, request: Request) -> Measurement:
        world = self.world
        simulation = Simulation(world, request.settings, self._random)
        window = Window(
            dataclasses.replace(request, rival=request.rival / world.ranks), world.epoch, simulation.batches
        )
        due, marks = 1, {0: (0.0, 0.0)}
        for kind, at in simulation.events():
            if kind == "got":
                window.got.append(at)
                window.samples.append(simulation.size)
                continue
            if kind == "epoch":
                window.epoch_ends.append((len(window.done), at))
            else:
                if window.done and window.opens_now(at):
                    window.opened = len(window.got)
                window.done.append(at)
                marks[len(window.done)] = at, simulation.cpu.used
                if len(window.done) % simulation.batches == 0:
                    continue
            if len(window.done) >= due:
                if not (more := window.remaining()):
                    break
                due += more
        found = window.estimate()
        seconds, cpu = np.subtract((simulation.now, simulation.cpu.used), marks[found.first])
        return Measurement(
            world.ranks * found.rate,
            world.ranks * found.steady,
            found.error,
            found.batch_samples,
            found.step_seconds,
            data_wait=found.data_wait,
            start_share=found.start_share,
            epoch_start=window.got[0],
            seconds=float(seconds),
            cpu_cores=float(cpu / seconds),
            host_cores=simulation.host_cpu / simulation.now,
            timeline=window.timeline(),
            **self._common(simulation),
        )


def search(
    host: Any, workload: Workload, candidates: dict | None = None, committed: Settings | None = None
) -> Decision:
    evidence = Evidence(workload, build_space(candidates or {}, workload))
    study = Study(evidence.space, workload.baseline, seed=0)
    while request := (decision := Decision(evidence, committed)).next(study.explore):
        evidence = evidence.plus(record := host.run(request))
        if request.kind == "trial":
            study.tell(request.settings, record.measurement and evidence.score(record.measurement))
    return decision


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
    start = changed(guess(world), pin_memory=True, persistent_workers=True, worker_threads=1)
    grid = itertools.product(sizes, counts, depths)
    return max(true_rate(world, changed(start, batch_size=b, num_workers=w, prefetch_factor=d)) for b, w, d in grid)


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
