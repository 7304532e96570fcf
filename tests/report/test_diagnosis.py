import dataclasses

import pytest

from autotune.config.settings import with_knobs
from autotune.config.train_config import load_config
from autotune.measure.records import CacheCosts, CacheUse, DataCheck, Failure
from autotune.report.analysis import RunAnalysis
from autotune.report.baseline_findings import baseline_findings
from autotune.report.bottlenecks import bottleneck_findings
from autotune.report.cache import wider_cache_findings
from autotune.report.findings import Finding, next_steps
from autotune.report.page import render
from autotune.search.decision import Decision
from benchmarks.simulated import SimulatedHost
from benchmarks.simulator import World, true_rate
from tests.conftest import outcome_of
from tests.search.test_simulated import BASELINE, FED, LATENT, MB, Meddling, run

CPU = World(cores=4, cpu=0.003)
DISK = World(cpu=0.0002, latency=0.001, disk_rate=900, jitter=0.02)


@pytest.fixture
def outcome(project):
    project.configure()

    def outcome(*arguments, **options):
        decision = run(*arguments, **options)
        return outcome_of(load_config(project.path), decision)

    return outcome


def finding(outcome, kind, about="tuned"):
    return next(each for each in outcome.findings if (each.kind, each.about) == (kind, about))


class Altered(SimulatedHost):
    """Adds fields to each measurement."""

    def __init__(self, world, alter):
        super().__init__(world)
        self._alter = alter

    def answer(self, request):
        record = super().answer(request)
        found = record.measurement
        return dataclasses.replace(record, measurement=found and dataclasses.replace(found, **self._alter(found)))


def test_waiting_for_a_core_is_not_shown_as_the_hand_over(outcome):
    found = outcome(CPU, host=Altered(CPU, lambda each: {"handover": 0.03} if each.cpu_cores > 3.5 else {}))
    assert found.measured.bottleneck == "cpu" and found.time_breakdown.loop[0].stage == "waiting for batches"


@pytest.mark.parametrize(("place", "is_advised"), [("Pillow", False), ("Photos.thumbnail", True)])
def test_cache_all_is_advised_only_for_what_the_default_cache_cannot_keep(project, place, is_advised):
    decision = run(CPU)
    analysis = RunAnalysis(decision.ranking, decision.settings, decision.evidence.runs(decision.settings))
    places = {"files": "Pillow", "all": place}
    costs = {scope: CacheCosts(scope, CacheUse((each,), MB, 1.0), 0.003, 0.001, 0.0) for scope, each in places.items()}
    assert any(wider_cache_findings(analysis, costs, project.configure())) == is_advised


def test_a_healthy_run_gets_no_advice(outcome):
    found = outcome(FED, with_knobs(BASELINE, num_workers=1))
    assert (found.measured.verdict, found.measured.bottleneck) == ("unchanged", "step")
    assert [(each.kind, each.next_step) for each in found.findings] == [("step", None)]
    assert "No loader, however fast" in found.findings[0].evidence


@pytest.mark.parametrize(
    ("world", "fixed", "kind"),
    [(CPU, {"cores": 64}, "cpu"), (DISK, {"disk_rate": 1e9, "latency": 0}, "storage")],
)
def test_the_planted_cause_is_named_with_what_mending_it_gives(outcome, world, fixed, kind):
    found, fixed = outcome(world), dataclasses.replace(world, **fixed)
    gain = true_rate(fixed, run(fixed).settings) / true_rate(world, found.settings)
    assert found.measured.bottleneck == kind
    assert finding(found, kind).gain == pytest.approx(gain, rel=0.25)


def test_full_cores_come_with_the_cores_that_would_do(outcome):
    text = finding(outcome(CPU), "cpu").evidence
    assert "3 ms of CPU per sample" in text and "cores, and there are 4" in text


def test_cores_that_other_programs_took_are_blamed_on_them(outcome):
    def crowded_out(found):
        return {"cpu_cores": min(1.0, found.cpu_cores), "other_cores": 3.0}

    limit = finding(outcome(CPU, host=Altered(CPU, crowded_out)), "cpu")
    assert "Other programs took 3.0" in limit.evidence and "Free those" in limit.next_step


@pytest.mark.parametrize("budget", [15, 20, 30])
def test_a_short_budget_goes_to_the_baseline_first_and_still_gives_a_diagnosis(outcome, budget):
    found = outcome(World(cpu=0.0002, latency=0.05), budget=budget)
    assert found.evidence.records[0].request.purpose == "baseline" and found.measured.cut_short
    limit = finding(found, "storage")
    assert "more workers" in limit.next_step and limit.gain <= 1.01 / (1 - found.measured.data_wait - 0.005)


def test_slow_storage_is_not_blamed_on_other_programs(outcome):
    host = Altered(world := dataclasses.replace(DISK, cores=4), lambda found: {"other_cores": 3.8})
    assert outcome(world, host=host).measured.bottleneck == "storage"


def test_a_search_that_was_cut_short_names_its_candidate_and_diagnoses_what_it_keeps(project):
    evidence = run(World(cpu=0.0002, latency=0.0005)).evidence
    records = tuple(record for record in evidence.records if record.request.purpose != "confirm")
    cut = Decision(dataclasses.replace(evidence, records=records), is_final=True)
    found = outcome_of(project.configure(), cut)
    assert found.settings == BASELINE and [each.kind for each in found.findings] == ["storage", "doubt"]
    assert "cut short" in found.findings[-1].title and found.time_breakdown.workers == BASELINE.num_workers
    assert f"num_workers={cut.finalist.num_workers}" in " ".join(found.notes)


def test_persistent_workers_are_never_said_to_restart(outcome):
    found = outcome(World(epoch=3000, worker_start=1.0, cpu=0.004), with_knobs(BASELINE, persistent_workers=True))
    assert not [each for each in found.findings if "workers again" in each.evidence or "to start" in each.evidence]


def test_a_loop_that_hardly_waits_is_not_sent_for_cores(outcome):
    host = Altered(FED, lambda found: {"data_wait": 0.07, "cpu_cores": 64.0, "step_seconds": 1.2 * found.step_seconds})
    found = outcome(FED, with_knobs(BASELINE, num_workers=1), host=host)
    assert not [each for each in found.findings if "cores" in f"{each.title} {each.next_step}"]


@pytest.mark.parametrize("is_explained", [False, True])
def test_a_result_with_no_waiting_says_that_loading_takes_the_steps_cores(is_explained):
    decision = run(World(2, cpu=0.0005, step_fixed=0.05, launch_cpu=0.049))
    usual = decision.evidence.runs(decision.settings)[-1]
    rate = 0.7 * decision.evidence.ceiling(decision.settings.batch_size)
    slowed = dataclasses.replace(usual, samples_per_sec=rate, data_wait=0.01, start_share=0.0, cpu_cores=2.0)
    analysis = RunAnalysis(decision.ranking, decision.settings, [slowed])
    (found,) = bottleneck_findings(analysis, has_step=True, is_explained=is_explained)
    slow_line = Finding("decoding", "tuned", "Decoding is slow", "", 1.3, "")
    assert "on cores that the step needs too" in found.evidence and found in next_steps([slow_line, found])


def test_latency_and_bandwidth_are_told_apart(outcome):
    assert "bandwidth" in finding(outcome(DISK), "storage").title
    assert "latency" in finding(outcome(LATENT, candidates={"num_workers": (2, 4)}), "storage").title


def test_what_was_wrong_with_the_baseline_is_said(outcome):
    assert finding(outcome(LATENT), "starved", "baseline").gain > 3
    crowded = outcome(dataclasses.replace(CPU, pools=True), with_knobs(BASELINE, num_workers=16, worker_threads=4))
    assert "65 threads, of 16 workers and the step" in finding(crowded, "oversubscribed", "baseline").evidence
    assert finding(outcome(World(epoch=3000, worker_start=1.0)), "startup", "baseline")
    assert "an epoch" in finding(outcome(World(cpu=2e-4, stall_chance=1e-3, stall=0.4)), "stalls", "baseline").evidence


def baseline_kinds(world, baseline, tuned, final_workers, **baseline_figures):
    """The kinds of finding on a baseline that runs at half the rate of the `tuned` settings."""
    decision = run(world, baseline)
    good = decision.evidence.runs(decision.settings)[-1]
    bad = dataclasses.replace(good, samples_per_sec=good.samples_per_sec / 2, **baseline_figures)
    before, after = RunAnalysis(decision.ranking, baseline, [bad]), RunAnalysis(decision.ranking, tuned, [good])
    return [each.kind for each in baseline_findings(before, after, final_workers)]


@pytest.mark.parametrize(("final_workers", "is_blamed"), [(8, True), (2, False)])
def test_too_few_workers_are_blamed_only_if_the_result_has_more(final_workers, is_blamed):
    few, many = (with_knobs(BASELINE, num_workers=count) for count in (2, 8))
    assert ("starved" in baseline_kinds(LATENT, few, many, final_workers, data_wait=0.5)) == is_blamed


def test_threads_that_stall_beside_other_programs_are_blamed_and_not_too_few_workers():
    baseline, tuned = (with_knobs(BASELINE, num_workers=2 + more, intra_op_threads=2 - more) for more in (0, 1))
    world = World(2, cpu=0.001, step_fixed=0.02, launch_cpu=0.019)
    assert baseline_kinds(world, baseline, tuned, 3, data_wait=0.2, cpu_cores=1.0, other_cores=1.0) == [
        "oversubscribed"
    ]


def test_limits_that_the_search_had_to_respect_are_named(outcome):
    tight = outcome(LATENT, shared_memory_free=100 * MB)
    assert tight.measured.bottleneck == "memory" and "--shm-size" in finding(tight, "memory").next_step
    host = Meddling(LATENT, lambda r: r.kind == "check" and r.settings.num_workers > 1 and DataCheck("Shard it.", 2))
    assert finding(outcome(LATENT, host=host), "serial").next_step == "Shard it."
    restarting = outcome(World(epoch=3000, worker_start=1.0, cpu=0.001), candidates={"persistent_workers": (False,)})
    assert restarting.measured.bottleneck == "startup"


def test_a_quota_is_named_when_the_cores_are_the_limit(outcome):
    has = SimulatedHost(CPU).workload(BASELINE).resources
    limited = dataclasses.replace(has, installed_cpus=64, allowed_cpus=64, cpu_quota=4.0)
    assert "quota is 4" in finding(outcome(CPU, facts={"resources": limited}), "cpus").evidence
    masked = dataclasses.replace(has, installed_cpus=64, slurm_cpus=16)
    assert "SLURM reserved 16" in finding(outcome(CPU, facts={"resources": masked}), "cpus").evidence


def test_workers_pinned_to_one_core_are_noticed(outcome):
    host = Altered(
        World(cores=1, cpu=0.003), lambda m: {"loads": m.loads and dataclasses.replace(m.loads, allowed_cpus=1)}
    )
    wide = SimulatedHost(CPU).workload(BASELINE).resources
    assert "pinned" in finding(outcome(CPU, host=host, facts={"resources": wide}), "cpus").title


@pytest.mark.parametrize(("fields", "words"), [({"other_cores": 6.0}, "machine"), ({"gpu_busy_before": 0.9}, "GPU")])
def test_a_busy_machine_makes_the_measurement_doubtful(outcome, fields, words):
    assert words in finding(outcome(FED, host=Altered(FED, lambda m: fields)), "doubt", "measurement").title


def test_a_falling_rate_makes_the_measurement_doubtful(outcome):
    factors = (0.8**number for number in range(99))
    host = Altered(LATENT, lambda found: {"samples_per_sec": found.samples_per_sec * next(factors)})
    assert "fell" in finding(outcome(LATENT, host=host), "doubt", "measurement").title


def test_the_page_is_offline_lists_failures_and_keeps_text_as_text(outcome):
    failure = Failure("crash", "<script>alert(1)</script>")
    host = Meddling(LATENT, lambda r: r.kind == "trial" and r.settings.num_workers > 9 and failure)
    page = render(outcome(LATENT, host=host))
    assert "Failed: &lt;script&gt;" in page and "<script" not in page
    assert page.count("<svg") == 3 and "Faster:" in page and "stands in" in page
    assert "src=" not in page and 'href="http' not in page


def test_waiting_while_a_device_works_is_no_loss(outcome):
    def overlapped(found):
        return {"data_wait": 0.7, "step_seconds": 0.3 * found.step_seconds} if found.timeline else {}

    found = outcome(FED, with_knobs(BASELINE, num_workers=1), host=Altered(FED, overlapped))
    assert finding(found, "step").gain < 1.05 and found.measured.data_wait < 0.05
