"""The live tuner's decisions, on a loop that is only arithmetic and has no clock."""

import dataclasses
import random

import numpy as np
import pytest

from autotune.config.knobs import KNOBS
from autotune.config.settings import Settings, with_knobs
from autotune.live_run.moves import Move, MovePlan
from autotune.live_run.tuner import LiveTuner
from autotune.live_run.windows import LoaderFacts, Window
from autotune.loading.batches import BatchSize
from autotune.measure.batch_timer import IntervalStats
from autotune.measure.evidence import Evidence, build_space
from autotune.measure.records import Resources, Workload
from autotune.measure.worker_timer import LOAD_ROW
from autotune.profiles.machine import Machine

START = Settings(batch_size=8, intra_op_threads=1)


@dataclasses.dataclass
class Loop:
    """Seconds are for one batch."""

    workers: int
    step: float = 0.01
    cpu: float = 0.001
    blocked: float = 0.1
    disk: float = 0.0  # the shortest period that storage allows
    cores: int = 16
    ranks: int = 1
    others: float = 0.0  # cores that other programs keep busy
    step_cpu: float = 0.0  # the share of the step that computes
    noise: float = 0.01
    first: Move | None = None

    def __post_init__(self):
        self.now, self.events, self.random = 0.0, [], random.Random(0)
        self.start = with_knobs(START, num_workers=self.workers)
        self.tuner = LiveTuner(self, self.start, first=self.first)

    def facts(self):
        has = Resources(self.cores, self.ranks, installed_cpus=self.cores, allowed_cpus=self.cores)
        workload = Workload(Machine("simulated", self.cores, None, self.ranks), has, self.start, tuple(KNOBS))
        return LoaderFacts(Evidence(workload, build_space({}, workload)), 8, BatchSize(), epoch_batches=10**6)

    def clock(self):
        return self.now

    def permit(self, settings, window):
        settings = dataclasses.replace(settings, boosts=())
        return settings if settings.num_workers != window.settings.num_workers else None

    def is_another_trying(self):
        return False

    def tell(self, event, text=""):
        self.events.append(event)

    def crowded_cpu(self, workers):
        return self.cpu * (1 + 0.01 * max(0, workers - self.cores) * (self.cpu > self.blocked))

    def period(self, workers):
        load = self.cpu + self.blocked
        return (
            max(self.step, load / workers, self.crowded_cpu(workers) / self.cores, self.disk)
            if workers
            else self.step + load
        )

    def run(self, seconds):
        until = self.now + seconds
        while self.now < until:
            settings = self.tuner.wanted
            workers, drift = settings.num_workers, self.random.lognormvariate(0, self.noise)
            period, round_size = self.period(workers) * drift, max(1, workers)
            count = round_size * (1 + int(0.25 / period / round_size))
            wall, wait, cpu = (
                count * period,
                count * (period - self.step * drift),
                count * self.crowded_cpu(workers) * drift,
            )
            blocked = max(self.blocked, workers * self.disk - self.cpu)
            loads = np.zeros(count, LOAD_ROW)
            loads["cpu"], loads["total"], loads["blocked"] = cpu / count, cpu / count, blocked
            place = {"loads": loads, "late": wait} if workers else {"wait_cpu": cpu, "host_cpu": cpu}
            self.now += wall
            computing = self.step_cpu * (wall - wait)
            place["host_cpu"] = place.get("host_cpu", 0) + computing
            place["machine_cpu"] = cpu + computing + self.others * wall
            self.tuner.see(settings, IntervalStats(count, wait, steps=count, step=wall - wait, wall=wall, **place))
        return self

    @property
    def share(self):
        return min(map(self.period, range(257))) / self.period(self.tuner.wanted.num_workers)


@pytest.mark.parametrize("workers", [0, 1, 4])
@pytest.mark.parametrize("costs", [{}, {"blocked": 1.2}, {"cpu": 0.06, "blocked": 0}, {"cpu": 0.5, "blocked": 0}])
def test_it_reaches_the_best_rate_and_then_leaves_the_settings_alone(workers, costs):
    loop = Loop(workers, **costs).run(25)
    assert loop.share > 0.95
    assert loop.tuner.gain.value == pytest.approx(loop.period(workers) / loop.period(loop.tuner.best.num_workers), 0.1)
    loop.events.clear()
    assert "trying" not in loop.run(900).events


@pytest.mark.parametrize(("handover_cpu", "is_tried"), [(0.0002, False), (0.004, True)])
def test_on_full_cores_boosts_are_tried_for_the_hand_overs_cpu_time_and_not_its_wait(handover_cpu, is_tried):
    loop, count = Loop(2, cores=2), 100
    loads = np.zeros(count, LOAD_ROW)
    loads["cpu"] = loads["total"] = 0.02
    cpu = count * handover_cpu
    stats = IntervalStats(count, 0.5, wait_cpu=cpu, steps=count, step=0.5, wall=1.0, host_cpu=cpu, loads=loads)
    plan = MovePlan(Window.of(loop.facts(), with_knobs(loop.start, worker_threads=1), [stats], 0.0))
    assert plan.is_full and any(move.settings.boosts for move in plan.moves(with_guesses=False)) == is_tried


def test_one_slow_round_after_a_slow_start_is_enough_to_try_other_settings():
    loop, loads = Loop(4), np.zeros(4, LOAD_ROW)
    loads["blocked"] = 1.0
    stats = IntervalStats(4, 1.0, late=1.0, steps=4, step=0.04, starts=1, restart=1.2, wall=1.04, loads=loads)
    loop.tuner.see(loop.start, stats)
    assert loop.tuner.wanted.num_workers > 4


def test_the_time_saved_is_that_of_the_same_batches_on_the_scripts_own_settings():
    assert Loop(2).run(600).tuner.saved == pytest.approx(600 * (0.101 / 2 / 0.01 - 1), 0.05)


@pytest.mark.parametrize("workers", [0, 2])
def test_slow_storage_gets_workers_even_where_other_programs_fill_the_cores(workers):
    assert Loop(workers, cpu=0.003, cores=2, others=2).run(40).share > 0.9


def test_a_fed_loop_is_never_disturbed():
    assert Loop(12, noise=0.05).run(900).events == []


def test_slower_storage_is_met_with_more_workers_and_one_line():
    loop = Loop(2).run(20)
    loop.blocked *= 5
    assert loop.run(20).share > 0.9 and loop.events.count("again") == 1


def test_workers_that_only_queue_for_a_full_disk_are_dropped_and_not_tried_for_ever():
    loop = Loop(4, blocked=0.05, disk=0.03, noise=0.04).run(900)
    assert loop.tuner.best.num_workers == 4 and loop.tuner.gain.value == 1 and loop.events.count("trying") <= 4


def test_storage_that_comes_and_goes_does_not_make_it_flap():
    loop = Loop(2).run(20)
    for _ in range(50):
        loop.blocked *= 3
        loop.run(10).blocked /= 3
        loop.run(10)
    assert loop.events.count("trying") <= 3


def test_a_rank_keeps_workers_that_end_its_wait_while_another_rank_holds_up_the_step():
    loop = Loop(1, blocked=0.04, ranks=2)
    while not loop.tuner.trial:
        loop.run(0.1)
    loop.step = 0.08
    loop.run(5).step = 0.01
    assert loop.run(5).share > 0.95


def test_a_wait_in_which_a_device_works_costs_one_trial():
    loop = Loop(4, step=0.005, blocked=0.04, disk=0.01)
    while not loop.tuner.trial:
        loop.run(0.1)
    loop.step = 0.0101  # it now waits for the step before
    while loop.tuner.trial:
        loop.run(0.1)
    loop.step = 0.005
    assert loop.run(600).events == ["trying", "dropped"] and loop.tuner.is_harmless(0.005)


def test_a_crowd_on_full_cores_is_thinned():
    assert Loop(32, cpu=0.2, blocked=0, cores=4).run(40).tuner.best.num_workers <= 8


def test_a_step_that_warms_up_is_no_gain():
    loop = Loop(4, step=0.02, blocked=0.01, disk=0.03)
    while not loop.tuner.trial:
        loop.run(0.1)
    loop.step, loop.disk = 0.005, 0.015
    assert loop.run(30).tuner.gain.value == 1


@pytest.mark.parametrize(("own", "kept"), [(2, 12), (16, 16)])
def test_borrowed_settings_are_compared_with_the_scripts_own(own, kept):
    first = Move("own", with_knobs(START, num_workers=own))
    loop = Loop(12, blocked=0.11 if kept == 12 else 0.15, first=first).run(20)
    assert loop.tuner.best.num_workers == kept and (loop.tuner.gain.value > 1) == (kept == 12)
