"""A result cannot disagree with itself, in a thousand simulated searches and live runs."""

import dataclasses
import math
import random

import pytest

from autotune.config.settings import Settings, with_knobs
from autotune.config.train_config import blank_config
from autotune.live_run.tuner import LiveTuner
from autotune.measure.evidence import CONFIRM
from autotune.measure.records import Record, Request
from autotune.report import wording
from autotune.report.diagnosis import diagnose
from autotune.report.outcome import conclude
from autotune.report.time_breakdown import break_down_time
from autotune.search.boosts import BoostSearch
from autotune.search.confirmation import Confirmation
from autotune.search.ranking import Ranking
from autotune.search.result import SearchResult
from benchmarks.simulated import SimulatedHost, search
from benchmarks.simulator import World, true_rate
from tests.live_run.test_tuner import Loop

WAITS = {"waiting for batches", "hand-over", "sampler", "epoch's start"}


def random_world(draw):
    """One in three is quiet. In the others, programs want half of the cores: steadily, or in bursts."""
    cores, step = draw.choice((2, 2, 4)), draw.uniform(0.02, 0.08)
    costs = draw.choice(
        (
            {"cpu": draw.uniform(0.0001, 0.001) * cores},
            {"cpu": 0.0001, "latency": draw.uniform(0.0003, 0.003)},
            {"cpu": 0.0002, "latency": 0.001, "disk_rate": draw.uniform(300, 1500)},
            {"cpu": 0.0004, "epoch": draw.randint(600, 3000), "worker_start": draw.uniform(0.05, 0.5)},
            {"cpu": 0.0001, "handover": draw.uniform(0.001, 0.02)},
        )
    )
    others = draw.choice(({}, {"others": cores / 2}, {"others": cores / 2, "others_period": draw.uniform(1, 8)}))
    launch = draw.choice((0.0, 0.95 * step))
    return World(cores, step_fixed=step, launch_cpu=launch, drift=draw.uniform(0.01, 0.08), **costs, **others)


def searched(world, workers, folder, seed=0, budget=math.inf):
    host = SimulatedHost(world, seed)
    decision = search(
        host, host.workload(Settings(workers, 64, 2 if workers else None, False, False, 1, 1)), budget=budget
    )
    if decision.settings is None:
        return None
    config = dataclasses.replace(blank_config(folder / "train_cfg.yaml"), step=1000 * world.step_fixed)
    return conclude(SearchResult(config, BoostSearch(decision, {}), decision.recommendation))


def check_account(rate, ceiling, wait, bottleneck, table, findings, batch):
    """What must hold for a search and for a live run alike."""
    seconds = {each.stage: each.seconds for each in table.loop}
    whole = sum(seconds.values())
    assert whole == pytest.approx(batch / rate, 1e-6)
    assert sum(seconds.get(stage, 0) for stage in WAITS) / whole == pytest.approx(wait, abs=0.0051)
    limit = ceiling / rate
    assert limit >= 1 / (1 - min(0.999, wait - 0.0051)) - 1e-9
    assert all(each.gain <= limit + 1e-6 for each in findings if each.gain and each.about == "tuned")
    losses = {
        "startup": seconds.get("epoch's start", 0),
        "waiting": seconds.get("waiting for batches", 0),
        "fetching": seconds.get("hand-over", 0) + seconds.get("sampler", 0),
        "slowed": seconds["step"] - batch / ceiling,
    }
    largest = max(losses, key=losses.get)
    if bottleneck == "step":
        assert limit < 1.25 and all(losses[each] < 0.1 * whole for each in ("startup", "waiting", "fetching"))
        step = next(each for each in findings if each.kind == "step")
        assert f"more than {limit - 1:.0%}" in step.evidence if step.gain else "may slow the step" in step.title
    else:
        assert all(each.kind != "step" for each in findings)
        causes = {
            "startup": {"startup"},
            "waiting": {"cpu", "storage", "serial", "memory", "transfer"},
            "fetching": {"cpu", "serial", "memory", "transfer"},
            "slowed": {"cpu", "unknown"},
        }
        assert bottleneck in causes[largest] or (bottleneck == "cpu" and limit < 1.25)


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_the_verdict_the_table_the_findings_and_the_profile_of_a_search_agree(first, tmp_path):
    for seed in range(first, first + 100):
        draw = random.Random(seed)
        world, budget = random_world(draw), draw.choice((math.inf, math.inf, draw.uniform(6, 20)))
        if not (outcome := searched(world, draw.choice((0, 1, 2, 4, 8)), tmp_path, seed, budget)):
            continue
        rate, ceiling, measured = outcome.rates["tuned"].value, outcome.rates["ceiling"].value, outcome.measured
        check_account(
            rate, ceiling, measured.data_wait, measured.bottleneck, outcome.time_breakdown, outcome.findings, 64
        )
        assert all(run.samples_per_sec <= ceiling * (1 + 1e-9) for _, run in outcome.evidence.trials)
        assert outcome.time_breakdown.workers == outcome.settings.num_workers == outcome.profile.settings.num_workers
        assert (measured.verdict == "unchanged") == (outcome.settings == outcome.evidence.baseline)
        if outcome.speedup:
            low, high = measured.speedup_interval
            assert outcome.speedup == pytest.approx(rate / outcome.rates["baseline"].value)
            assert low - 0.005 <= outcome.speedup <= high + 0.005 and not outcome.unresolved_gain


@pytest.mark.parametrize("first", range(0, 600, 300))
def test_the_verdict_the_table_and_the_findings_of_a_live_run_agree(first):
    for seed in range(first, first + 300):
        draw = random.Random(seed)
        costs = {"step": draw.uniform(0.005, 0.05), "cpu": draw.uniform(0.001, 0.06), "blocked": draw.choice((0, 0.02))}
        cores, disk, step_cpu = draw.choice((2, 4)), draw.choice((0, 0, 0.03)), draw.choice((0, 1))
        machine = {"cores": cores, "others": draw.choice((0, cores / 2)), "noise": draw.uniform(0.01, 0.1)}
        loop = Loop(draw.choice((0, 1, 2, 8)), disk=disk, step_cpu=step_cpu, **costs, **machine).run(draw.uniform(3, 8))
        run = loop.tuner.latest.analysis()
        findings, table = diagnose(run, None, has_step=True), break_down_time(run, None)
        check_account(run.rate, run.ceiling, run.measurement.data_wait, run.bottleneck, table, findings, 8)
        assert not (step_cpu and loop.tuner.is_harmless(1e-9))


@pytest.mark.parametrize(("threads", "step_cpu", "is_sure"), [(4, 1, False), (1, 1, True), (4, 0, True)])
def test_a_live_run_sets_no_limit_where_its_workers_may_slow_the_step(threads, step_cpu, is_sure):
    loop = Loop(2, step=0.02, cpu=0.02, blocked=0, cores=4, step_cpu=step_cpu)
    loop.start = with_knobs(loop.start, intra_op_threads=threads)
    loop.tuner = LiveTuner(loop, loop.start)
    first = diagnose(loop.run(3).tuner.latest.analysis(), None, has_step=True)[0]
    assert first.kind == "step" and ("No loader" in first.evidence) == is_sure


def test_bursts_of_other_programs_are_not_taken_for_a_gain_and_leave_the_answer_open(tmp_path):
    outcomes = []
    for seed in range(40):
        world = World(2, cpu=0.002, others=2, others_period=random.Random(seed).uniform(2, 9), drift=0.03)
        outcome = searched(world, 4, tmp_path, seed)
        outcomes.append(outcome)
        if outcome.measured.verdict == "faster":
            assert true_rate(world, outcome.settings) > true_rate(world, outcome.evidence.baseline)
    open_ones = [each for each in outcomes if each.unresolved_gain]
    assert len(open_ones) > 10 and all(each.settings == each.evidence.baseline for each in open_ones)
    assert wording.headline(open_ones[0]).startswith("Inconclusive")


def slowed(probe, slowness):
    rate = probe.samples_per_sec / slowness
    return dataclasses.replace(probe, samples_per_sec=rate, step_seconds=probe.step_seconds * slowness)


class DisturbedProbe(SimulatedHost):
    """Until the first trial, its probes read a third of the true ceiling."""

    slowness = 3

    def _trial(self, request):
        self.slowness = 1
        return super()._trial(request)

    def _probe(self, request):
        return slowed(super()._probe(request), self.slowness)


@pytest.mark.parametrize("launch_cpu", [0.0, 0.019])
def test_a_beaten_ceiling_is_measured_again_and_the_gain_behind_it_is_found(launch_cpu):
    host = DisturbedProbe(World(8, cpu=0.0001, latency=0.002, launch_cpu=launch_cpu))
    decision = search(host, host.workload(Settings(2, 64, 2, False, False, 1, 1)))
    assert any(each.request.purpose == "beaten ceiling" for each in decision.evidence.records)
    assert true_rate(host.world, decision.settings) > 0.95 * 64 / 0.02


def test_a_scripts_gain_is_said_to_be_of_training_alone_if_the_rest_of_the_epoch_was_not_timed(tmp_path):
    host = SimulatedHost(World(4, cpu=0.0001, latency=0.002))
    decision = search(host, host.workload(Settings(1, 64, 2, False, False, 1, 1)))
    for command in (("python", "train.py"), None):
        config = dataclasses.replace(blank_config(tmp_path / "train_cfg.yaml"), command=command)
        warnings = conclude(SearchResult(config, BoostSearch(decision, {}), decision.recommendation)).warnings
        assert any("that of the training loop" in each for each in warnings) == bool(command)


THREADED, SINGLE = Settings(2, 64, 2, False, False, 2, 1), Settings(1, 64, 2, False, False, 1, 1)


def in_bursts(*trials):
    """The ranking on two cores after these trials, each given as settings, purpose, rate and the others' cores."""
    host = SimulatedHost(World(2, cpu=0.0005, step_fixed=0.05, launch_cpu=0.049))
    evidence = search(host, host.workload(THREADED)).evidence
    run, records = evidence.trials[0][1], evidence.of_kind("inspect", "probe")
    for settings, purpose, rate, others in trials:
        figures = {"samples_per_sec": rate, "steady_per_sec": rate, "cpu_cores": 2 - others, "other_cores": others}
        records.append(Record(Request("trial", settings, purpose), dataclasses.replace(run, data_wait=0, **figures)))
    return Ranking(dataclasses.replace(evidence, records=tuple(records)))


def test_a_trial_in_a_pause_of_other_programs_does_not_beat_better_settings_that_met_a_burst():
    assert in_bursts((THREADED, "baseline", 680, 0), (SINGLE, "predicted", 490, 1)).best().settings == SINGLE
    assert in_bursts((THREADED, "baseline", 680, 0), (SINGLE, "predicted", 490, 0)).best().settings == THREADED


def test_in_bursts_only_runs_that_met_a_like_load_are_compared():
    ours = [(SINGLE, CONFIRM, rate, others) for rate, others in ((840, 0), (420, 1), (420, 1), (420, 1))]
    theirs = [(THREADED, CONFIRM, rate, others) for rate, others in ((350, 1), (700, 0), (700, 0), (700, 0))]
    confirmation = Confirmation(in_bursts(*ours, *theirs), SINGLE, THREADED, CONFIRM)
    assert len(confirmation.pairs) == 2 and confirmation.gain.value == pytest.approx(1.2) and confirmation.next()


@pytest.mark.parametrize(
    ("is_final", "our_others", "their_others", "is_faster"),
    [(True, 1, 1, True), (False, 1, 1, False), (True, 0.5, 1, False)],
)
def test_a_busy_search_that_runs_out_of_time_keeps_a_large_gain_that_other_programs_cannot_explain(
    is_final, our_others, their_others, is_faster
):
    ranking = in_bursts(*2 * [(SINGLE, CONFIRM, 560, our_others), (THREADED, CONFIRM, 320, their_others)])
    assert Confirmation(ranking, SINGLE, THREADED, CONFIRM, is_final).is_faster == is_faster


class ThreadsStall(SimulatedHost):
    """Its step takes four times as long with more than one thread."""

    def _probe(self, request):
        return slowed(super()._probe(request), 4 if request.settings.intra_op_threads > 1 else 1)


@pytest.mark.parametrize("others", [0, 1])
def test_no_time_goes_to_threads_with_which_the_step_alone_was_far_slower(others):
    host = ThreadsStall(World(2, cpu=0.0001, step_fixed=0.05, launch_cpu=0.049, others=others))
    trials = search(host, host.workload(THREADED)).evidence.trials
    assert {each.intra_op_threads for each, _ in trials if each != THREADED} == {1}


def test_a_confirmation_ends_although_no_run_finds_a_partner():
    ranking = in_bursts(*12 * [(SINGLE, CONFIRM, 420, 1), (THREADED, CONFIRM, 700, 0)])
    confirmation = Confirmation(ranking, SINGLE, THREADED, CONFIRM)
    assert not (confirmation.next() or confirmation.gain)
