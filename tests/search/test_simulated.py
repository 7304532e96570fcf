"""The search's decisions, on simulated machines and with no clock."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.search.decision import Decision
from autotune.search.evidence import CONFIRM, Evidence
from autotune.search.rules import Rules
from autotune.search.space import build_space
from autotune.search.study import Study
from autotune.settings import Settings, changed
from autotune.trial.messages import DataCheck, Failure, Record, Request
from benchmarks.simulated import SimulatedHost, best_rate, guess, search, worlds
from benchmarks.simulator import World, true_rate

BASELINE = Settings(2, 64, 2, False, False, 1, 1)
LATENT = World(cpu=0.0002, latency=0.004)
FED = World(cpu=0.0001)
MB = 2**20


class Meddling(SimulatedHost):
    """Answers some requests with `meddle(request)`: a Failure, a DataCheck, or None for the usual."""

    def __init__(self, world, meddle):
        super().__init__(world)
        self._meddle = meddle

    def run(self, request):
        if answer := self._meddle(request):
            return Record(request, **{"failure" if isinstance(answer, Failure) else "check": answer})
        return super().run(request)


def run(world, baseline=BASELINE, candidates=None, seed=0, host=None, committed=None, facts=None, **resources):
    host = host or SimulatedHost(world, seed)
    return search(host, dataclasses.replace(host.workload(baseline, **resources), **facts or {}), candidates, committed)


@pytest.mark.parametrize(("name", "world", "candidates"), [each for each in worlds(0) if each[1].cores in (16, 256)])
def test_large_machines_are_tuned_in_few_trials(name, world, candidates):
    decision = run(world, guess(world), candidates)
    assert len(decision.evidence.search_records) <= 15
    assert true_rate(world, decision.settings) >= 0.95 * best_rate(world, bool(candidates))


def test_slow_storage_gets_more_workers_than_cores_but_not_twice_too_many():
    decision = run(dataclasses.replace(LATENT, cores=2))
    assert decision.verdict == "faster"
    assert 13 <= decision.settings.num_workers <= 26  # 64 * 4.2 ms to load, 20 ms to step
    assert not decision.settings.persistent_workers


@pytest.mark.parametrize("stalls", [{}, {"stall_chance": 0.001, "stall": 0.5}])
def test_a_probe_that_waited_unusually_little_is_no_sign_of_a_full_disk(stalls):
    class Lucky(SimulatedHost):
        def _probe(self, request):
            found = super()._probe(request)
            loads = dataclasses.replace(found.loads, blocked=tuple(each / 3 for each in found.loads.blocked))
            return dataclasses.replace(found, loads=loads)

    world = World(cpu=0.00005, latency=0.0003 if stalls else 0.002, **stalls)
    assert true_rate(world, run(world, host=Lucky(world)).settings) > 0.9 * best_rate(world, False)


def test_a_baseline_at_the_best_is_rarely_called_slower():
    world = World(cores=8, cpu=0.004, drift=0.08, epoch=10**7)
    verdicts = [run(world, changed(BASELINE, num_workers=10), seed=seed).verdict for seed in range(40)]
    assert verdicts.count("faster") <= 2


def test_a_baseline_at_the_ceiling_is_only_made_leaner():
    decision = run(FED, changed(BASELINE, num_workers=16))
    assert (decision.verdict, decision.settings.num_workers) == ("leaner", 1)


def test_confirmation_alternates_and_only_its_runs_give_the_ratio():
    decision = run(LATENT)
    order = [record.settings == BASELINE for record in decision.evidence.records if record.request.purpose == CONFIRM]
    assert order == [False, True, True, False]
    truth = true_rate(LATENT, decision.settings) / true_rate(LATENT, BASELINE)
    assert len(decision.duel.pairs) == 2 and decision.duel.ratio == pytest.approx(truth, rel=0.1)


def test_no_gain_is_called_faster_before_it_is_confirmed():
    evidence = run(LATENT).evidence
    for count in range(len(evidence.records)):
        assert Decision(dataclasses.replace(evidence, records=evidence.records[:count])).verdict == "unchanged"


def test_auto_takes_the_smallest_batch_that_is_about_as_fast():
    world = World(cpu=0.00005, step_fixed=0.002, step_sample=0.001)
    assert run(world, changed(BASELINE, batch_size=4), {"batch_size": None}).settings.batch_size in (64, 128)
    assert run(world, changed(BASELINE, batch_size=1024), {"batch_size": None}).settings.batch_size in (64, 128)
    assert run(world, changed(BASELINE, batch_size=4)).settings.batch_size == 4


def test_gpu_memory_bounds_the_batch_with_some_to_spare():
    for fits, chosen in ((400, 256), (270, 128)):
        decision = run(dataclasses.replace(FED, gpu_samples=fits), candidates={"batch_size": None})
        assert decision.settings.batch_size == chosen
        assert sum(record.settings.batch_size > fits for record in decision.evidence.records) <= 1


def test_a_baseline_that_runs_out_of_gpu_memory_is_repaired():
    decision = run(dataclasses.replace(FED, gpu_samples=40), candidates={"batch_size": (16, 32, 64)})
    assert (decision.verdict, decision.settings.batch_size) == ("repaired", 32)


@settings(max_examples=25)
@given(st.integers(30, 2000), st.sampled_from([1, 4]), st.sampled_from(["shared_memory_free", "memory_free"]))
def test_nothing_runs_or_wins_that_would_not_fit(megabytes, ranks, kind):
    world, baseline = dataclasses.replace(LATENT, ranks=ranks), changed(BASELINE, num_workers=0)
    decision = run(world, baseline, **{kind: ranks * megabytes * MB})
    for each in [record.settings for record in decision.evidence.search_records] + [decision.settings]:
        queued = each.num_workers * (each.prefetch_factor or 0)
        assert 2 * queued * 64 * world.sample_bytes <= megabytes * MB


def test_open_files_bound_the_workers():
    assert run(LATENT, open_files=50).settings.num_workers <= 5


def test_memory_that_workers_copy_is_projected_to_the_epochs_end():
    class Copying(SimulatedHost):
        def run(self, request):
            record = super().run(request)
            if found := record.measurement:
                loads = found.loads and dataclasses.replace(found.loads, private=20 * MB, shared=2**31, copied=MB)
                record = dataclasses.replace(record, measurement=dataclasses.replace(found, loads=loads))
            return record

    decision = run(LATENT, host=Copying(LATENT), facts={"object_bytes": 2**30}, memory_free=6 * 2**30)
    assert decision.settings.num_workers == 4
    assert "NumPy" in decision.judge.rules.refusal(changed(BASELINE, num_workers=8)).reason


@pytest.mark.parametrize("kind", ["crash", "hang", "host_memory"])
def test_a_failure_bounds_the_search(kind):
    host = Meddling(LATENT, lambda r: r.kind == "trial" and r.settings.num_workers > 5 and Failure(kind, "no"))
    decision = run(LATENT, host=host)
    failed = [record.settings.num_workers for record in decision.evidence.records if record.failure]
    assert failed == sorted(set(failed), reverse=True) and len(failed) <= 4
    assert decision.verdict == "faster" and 3 <= decision.settings.num_workers <= 5


def test_one_failure_of_the_baseline_is_not_a_repair():
    failures = [Failure("error", "bad sample")]
    once = Meddling(LATENT, lambda request: request.purpose == "baseline" and failures and failures.pop())
    assert run(LATENT, host=once).verdict == "faster"
    always = Meddling(LATENT, lambda r: r.kind == "trial" and r.settings == BASELINE and Failure("error", "no"))
    assert run(LATENT, host=always).verdict == "repaired"


def test_only_checked_settings_win():
    host = Meddling(LATENT, lambda r: r.kind == "check" and r.settings.num_workers > 1 and DataCheck("wrong", 2))
    decision = run(LATENT, host=host)
    assert decision.verdict == "repaired" and decision.settings.num_workers <= 1


def test_samples_that_cannot_be_read_for_checking_allow_nothing_riskier_than_the_baseline():
    bad = Failure("error", "OSError: truncated")
    once = Meddling(LATENT, lambda request: request.kind == "inspect" and not request.purpose and bad)
    assert run(LATENT, host=once).settings.num_workers > 2
    world = dataclasses.replace(LATENT, epoch=3000, worker_start=1.0)
    always = Meddling(world, lambda request: request.kind == "inspect" and bad)
    found = run(world, host=always, facts={"has_set_epoch": True}).settings
    assert found.num_workers <= 2 and not found.persistent_workers


def test_a_batch_size_that_the_script_ignores_cannot_win():
    host = SimulatedHost(FED)
    workload = host.workload(BASELINE)
    probe = host.run(Request("probe", BASELINE))
    ignored = dataclasses.replace(probe, request=Request("probe", smaller := changed(BASELINE, batch_size=32)))
    rules = Rules(Evidence(workload, build_space({"batch_size": None}, workload), (probe, ignored), script=True))
    assert "whichever size" in rules.refusal(smaller).reason and rules.allows(changed(BASELINE, num_workers=1))


def test_persistence_needs_a_gain_and_a_reachable_epoch():
    world = World(epoch=3000, worker_start=1.0)
    assert run(world).settings.persistent_workers
    host = Meddling(world, lambda request: request.kind == "epochs" and DataCheck("hidden"))
    decision = run(world, changed(BASELINE, persistent_workers=True), host=host, facts={"has_set_epoch": True})
    assert decision.verdict == "repaired" and not decision.settings.persistent_workers


def test_with_a_worker_init_fn_zero_workers_is_tried_only_as_the_baseline():
    world = World(cpu=1e-6, step_fixed=0.001, handover=0.002)
    assert run(world).settings.num_workers == 0
    assert all(r.settings.num_workers for r in run(world, facts={"has_worker_init": True}).evidence.records)


def test_listed_and_fixed_knobs_are_respected():
    decision = run(LATENT, candidates={"num_workers": (3, 7), "prefetch_factor": (2,)})
    assert {record.settings.num_workers for record in decision.evidence.search_records} <= {2, 3, 7}
    assert decision.settings.num_workers == 7 and "prefetch_factor" not in decision.evidence.space.searched


def test_committed_settings_stay_unless_beaten():
    assert run(LATENT, committed=changed(BASELINE, num_workers=24)).keeps_committed
    assert not run(LATENT, committed=changed(BASELINE, num_workers=5)).keeps_committed


def test_the_gpu_ratio_scores_only_if_the_ceiling_read_above_zero():
    evidence = run(LATENT).evidence
    probe = next(record for record in evidence.records if record.request.kind == "probe")

    def reading(record, busy):
        return dataclasses.replace(record, measurement=dataclasses.replace(record.measurement, gpu_busy=busy))

    for ceiling, factor in ((0.9, 0.5**0.1), (0.0, 1)):
        fresh = dataclasses.replace(evidence, records=()).plus(reading(probe, ceiling))
        found = fresh.plus(reading(evidence.search_records[0], 0.5)).trials[0][1]
        assert fresh.score(found) == pytest.approx(found.samples_per_sec * factor)


def test_the_study_holds_every_trial_and_samples_within_the_space():
    evidence = run(LATENT).evidence
    study = Study(evidence.space, BASELINE, seed=1)
    study.tell(BASELINE, 5.0)
    study.tell(changed(BASELINE, num_workers=8), None)
    suggestion = study.explore(lambda each: each.num_workers > 2)
    study.tell(suggestion, 9.0)
    assert evidence.space.holds(suggestion) and study.study.best_value == 9.0
    assert study.explore(lambda each: False) is None
