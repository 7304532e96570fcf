"""The search's decisions, on simulated machines and with no clock."""

import dataclasses

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.storages.journal import JournalFileBackend, JournalStorage

from autotune.config.settings import Settings, with_knobs
from autotune.measure.evidence import CONFIRM, Evidence, build_space
from autotune.measure.records import Constraint, DataCheck, Failure, Record, Request
from autotune.safety.policy import UNPROVEN_COUNTS, SafetyPolicy
from autotune.search.cost_model import CostModel
from autotune.search.decision import Decision
from autotune.search.study import Study
from benchmarks.simulated import SimulatedHost, best_rate, guess, search, session_on, worlds
from benchmarks.simulator import World, true_rate

BASELINE = Settings(2, 64, 2, False, False, 1, 1)
LATENT = World(cpu=0.0002, latency=0.004, jitter=0.03)
SLIGHT = World(cpu=0.0002, latency=0.0005)
FED = World(cpu=0.0001)
MB = 2**20


class Meddling(SimulatedHost):
    """Answers some requests with `meddle(request)`: a Failure, a DataCheck, or None for the usual."""

    def __init__(self, world, meddle):
        super().__init__(world)
        self._meddle = meddle

    def answer(self, request):
        if answer := self._meddle(request):
            return Record(request, **{"failure" if isinstance(answer, Failure) else "check": answer})
        return super().answer(request)


def run(world, baseline=BASELINE, candidates=None, seed=0, host=None, committed=None, facts=None, budget=1e9, **limits):
    host = host or SimulatedHost(world, seed)
    workload = dataclasses.replace(host.workload(baseline, **limits), **facts or {})
    return search(host, workload, candidates, committed, budget)


@pytest.mark.parametrize(("name", "world", "candidates"), [each for each in worlds(0) if each[1].cores in (16, 256)])
def test_large_machines_are_tuned_in_few_trials(name, world, candidates):
    decision = run(world, guess(world), candidates)
    assert len(decision.evidence.search_records) <= 15
    assert true_rate(world, decision.settings) >= 0.95 * best_rate(world, bool(candidates))


def test_slow_storage_gets_more_workers_than_cores_but_not_twice_too_many():
    decision = run(dataclasses.replace(LATENT, cores=2))
    assert decision.verdict == "faster"
    assert decision.settings.num_workers == 16  # 64 * 4.2 ms to load and 20 ms to step need 14, and then headroom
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


def test_workers_are_not_multiplied_further_once_more_of_them_have_gained_nothing():
    class Unfair(SimulatedHost):
        """A disk that serves some reads at once and starves the others, so that the usual wait shows no queue."""

        def answer(self, request):
            record = super().answer(request)
            if not ((found := record.measurement) and found.loads):
                return record
            loads = dataclasses.replace(found.loads, blocked=tuple(0.2 for _ in found.loads.blocked))
            return dataclasses.replace(record, measurement=dataclasses.replace(found, loads=loads))

    world = World(cpu=0.00001, disk_rate=320, step_fixed=0.001)
    tried = run(world, host=Unfair(world)).evidence.trials
    assert max(each.num_workers for each, _ in tried) <= 2 * world.cores


def test_a_worker_is_left_time_to_hand_its_batch_over():
    world = World(cpu=0.00028, jitter=0.01, handover=0.004)  # 18 ms to load, and 24 ms to take it and step
    assert run(world, with_knobs(BASELINE, num_workers=0)).settings.num_workers == 2


def test_a_baseline_at_the_best_is_not_called_slower():
    world = World(cores=8, cpu=0.004, drift=0.08, epoch=10**7)
    verdicts = [run(world, with_knobs(BASELINE, num_workers=10), seed=seed).verdict for seed in range(25)]
    assert "faster" not in verdicts


def test_a_baseline_at_the_ceiling_is_only_made_leaner():
    decision = run(FED, with_knobs(BASELINE, num_workers=16))
    assert (decision.verdict, decision.settings.num_workers) == ("leaner", 1)


@pytest.mark.parametrize(("world", "order"), [(SLIGHT, "ABBA"), (LATENT, "ABA")])
def test_confirmation_alternates_and_a_plain_gain_needs_one_run_of_the_baseline(world, order):
    decision = run(world)
    confirming = [record for record in decision.evidence.records if record.request.purpose == CONFIRM]
    assert "".join("AB"[record.settings == BASELINE] for record in confirming) == order
    truth = true_rate(world, decision.settings) / true_rate(world, BASELINE)
    assert decision.confirmation.gain.value == pytest.approx(truth, rel=0.1)


def test_a_plain_gain_spares_a_script_its_last_start():
    world, candidates = World(cpu=0.00005), {"batch_size": (64, 256)}
    workload = (host := SimulatedHost(world)).workload(BASELINE)
    evidence = Evidence(workload, build_space(candidates, workload), script=True)
    decision = session_on(host, evidence).search_knobs(evidence)
    sizes = [record.settings.batch_size for record in decision.evidence.records if record.request.purpose == CONFIRM]
    assert (decision.verdict, sizes) == ("faster", [256, 256, 64, 64])


def test_no_gain_is_called_faster_before_it_is_confirmed():
    evidence = run(LATENT).evidence
    for count in range(len(evidence.records) - 1):
        assert Decision(dataclasses.replace(evidence, records=evidence.records[:count])).verdict == "unchanged"


def test_one_slow_run_of_the_baseline_is_no_plain_gain():
    class Unlucky(SimulatedHost):
        slowed = False

        def _trial(self, request):
            found = super()._trial(request)
            if request.purpose != CONFIRM or request.settings.num_workers < 16 or self.slowed:
                return found
            self.slowed = True
            return dataclasses.replace(found, samples_per_sec=found.samples_per_sec / 2)

    assert run(FED, with_knobs(BASELINE, num_workers=16), host=Unlucky(FED)).verdict != "faster"


def test_auto_takes_the_smallest_batch_that_is_about_as_fast():
    world = World(cpu=0.00005, step_fixed=0.002, step_sample=0.001)
    assert run(world, with_knobs(BASELINE, batch_size=4), {"batch_size": None}).settings.batch_size in (64, 128)
    assert run(world, with_knobs(BASELINE, batch_size=1024), {"batch_size": None}).settings.batch_size in (64, 128)
    assert run(world, with_knobs(BASELINE, batch_size=4)).settings.batch_size == 4


def test_gpu_memory_bounds_the_batch_with_some_to_spare():
    for fits, chosen in ((400, 256), (270, 128)):
        decision = run(dataclasses.replace(FED, gpu_samples=fits), candidates={"batch_size": None})
        assert decision.settings.batch_size == chosen
        assert sum(record.settings.batch_size > fits for record in decision.evidence.records) <= 1


def test_a_baseline_that_runs_out_of_gpu_memory_is_repaired():
    decision = run(dataclasses.replace(FED, gpu_samples=40), candidates={"batch_size": (16, 32, 64)})
    assert (decision.verdict, decision.settings.batch_size) == ("repaired", 32)


@settings(max_examples=8)
@given(st.integers(30, 2000), st.sampled_from([1, 4]), st.sampled_from(["shared_memory_free", "memory_free"]))
def test_nothing_runs_or_wins_that_would_not_fit(megabytes, ranks, kind):
    world, baseline = dataclasses.replace(LATENT, ranks=ranks), with_knobs(BASELINE, num_workers=0)
    decision = run(world, baseline, **{kind: ranks * megabytes * MB})
    for each in [record.settings for record in decision.evidence.search_records] + [decision.settings]:
        queued = each.num_workers * (each.prefetch_factor or 0)
        assert 2 * queued * 64 * world.sample_bytes <= megabytes * MB


def test_open_files_bound_the_workers():
    assert run(LATENT, open_files=50).settings.num_workers == 5  # five for each, twice over


def test_memory_that_workers_copy_is_projected_to_the_epochs_end():
    class Copying(SimulatedHost):
        def answer(self, request):
            record = super().answer(request)
            if found := record.measurement:
                loads = found.loads and dataclasses.replace(found.loads, private=20 * MB, shared=2**31, copied=MB)
                record = dataclasses.replace(record, measurement=dataclasses.replace(found, loads=loads))
            return record

    decision = run(LATENT, host=Copying(LATENT), facts={"object_bytes": 2**30}, memory_free=6 * 2**30)
    assert decision.settings.num_workers == 4
    assert "NumPy" in decision.ranking.policy.refusal(with_knobs(BASELINE, num_workers=8)).reason


@pytest.mark.parametrize("kind", ["crash", "hang", "host_memory"])
def test_a_failure_bounds_the_search(kind):
    host = Meddling(LATENT, lambda r: r.kind == "trial" and r.settings.num_workers > 5 and Failure(kind, "no"))
    decision = run(LATENT, host=host)
    failed = [record.settings.num_workers for record in decision.evidence.records if record.failure]
    assert failed == sorted(set(failed), reverse=True) and len(failed) <= 4
    allowed = [n for n in range(1, 6) if decision.ranking.policy.allows(with_knobs(BASELINE, num_workers=n))]
    assert (decision.verdict, decision.settings.num_workers) == ("faster", max(allowed))


def test_one_failure_of_the_baseline_is_not_a_repair():
    failures = [Failure("error", "bad sample")]
    once = Meddling(LATENT, lambda request: request.purpose == "baseline" and failures and failures.pop())
    assert run(LATENT, host=once).verdict == "faster"
    always = Meddling(LATENT, lambda r: r.kind == "trial" and r.settings == BASELINE and Failure("error", "no"))
    assert run(LATENT, host=always).verdict == "repaired"


def test_only_checked_settings_win():
    host = Meddling(LATENT, lambda r: r.kind == "check" and r.settings.num_workers > 1 and DataCheck("wrong", 2))
    decision = run(LATENT, host=host)
    assert decision.verdict == "repaired" and decision.settings.num_workers == 1


def test_samples_that_cannot_be_read_for_checking_allow_nothing_riskier_than_the_baseline():
    bad = Failure("error", "OSError: truncated")
    once = Meddling(LATENT, lambda request: request.kind == "inspect" and not request.purpose and bad)
    assert run(LATENT, host=once).settings == run(LATENT).settings
    world = dataclasses.replace(LATENT, epoch=3000, worker_start=1.0)
    always = Meddling(world, lambda request: request.kind == "inspect" and bad)
    found = run(world, host=always, facts={"has_set_epoch": True}).settings
    assert found.num_workers == 2 and not found.persistent_workers


def test_a_stream_without_proof_keeps_its_workers_unless_the_config_trusts_it():
    host = Meddling(
        LATENT, lambda r: r.kind == "check" and DataCheck(constraints=(Constraint(UNPROVEN_COUNTS, "too long"),))
    )
    decision = run(LATENT, host=host, facts={"stream": True})
    assert decision.settings.num_workers == 2 and decision.verdict != "repaired"
    trusting = SafetyPolicy(dataclasses.replace(decision.evidence, trusts_stream=True))
    assert trusting.allows(with_knobs(BASELINE, num_workers=8))


def test_under_a_quota_neighbours_on_the_other_cpus_fill_no_cores():
    evidence = run(world := dataclasses.replace(LATENT, cores=4)).evidence
    found = dataclasses.replace(evidence.trials[0][1], cpu_cores=2.0, other_cores=20.0)
    has = dataclasses.replace(evidence.workload.resources, allowed_cpus=64, cpu_quota=world.cores)
    limited = dataclasses.replace(evidence, workload=dataclasses.replace(evidence.workload, resources=has))
    assert evidence.cores_full(found) and not limited.cores_full(found) and not limited.cores_taken(found)


def test_a_batch_size_that_the_script_ignores_cannot_win():
    host = SimulatedHost(FED)
    workload = host.workload(BASELINE)
    probe = host.run(Request("probe", BASELINE))
    ignored = dataclasses.replace(probe, request=Request("probe", smaller := with_knobs(BASELINE, batch_size=32)))
    constraints = SafetyPolicy(
        Evidence(workload, build_space({"batch_size": None}, workload), (probe, ignored), script=True)
    )
    assert "whichever size" in constraints.refusal(smaller).reason and constraints.allows(
        with_knobs(BASELINE, num_workers=1)
    )


def test_persistence_needs_a_gain_and_a_reachable_epoch():
    world = World(epoch=3000, worker_start=1.0)
    assert run(world).settings.persistent_workers
    host = Meddling(world, lambda request: request.kind == "epochs" and DataCheck("hidden"))
    decision = run(world, with_knobs(BASELINE, persistent_workers=True), host=host, facts={"has_set_epoch": True})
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
    assert run(LATENT, committed=with_knobs(BASELINE, num_workers=24)).keeps_committed
    assert not run(LATENT, committed=with_knobs(BASELINE, num_workers=5)).keeps_committed


def test_the_gpu_ratio_scores_only_if_the_ceiling_read_above_zero():
    evidence = run(LATENT).evidence
    probe = next(record for record in evidence.records if record.request.kind == "probe")

    def reading(record, busy):
        return dataclasses.replace(record, measurement=dataclasses.replace(record.measurement, gpu_busy=busy))

    for ceiling, factor in ((0.9, 0.5**0.1), (0.0, 1)):
        fresh = dataclasses.replace(evidence, records=()).plus(reading(probe, ceiling))
        found = fresh.plus(reading(evidence.search_records[0], 0.5)).trials[0][1]
        assert fresh.score(found) == pytest.approx(found.samples_per_sec * factor)


def test_the_sampler_finds_what_the_model_cannot_know_and_the_stored_study_shows_it(tmp_path):
    world = World(cpu=0.002, thread_gain=0.9)
    host, path = SimulatedHost(world), tmp_path / "study.log"
    workload, candidates = host.workload(with_knobs(BASELINE, num_workers=1)), {"num_workers": (1,)}
    decision = search(host, workload, candidates, study=Study(build_space(candidates, workload), 0, path))
    assert true_rate(world, decision.settings) > 2 * true_rate(world, workload.baseline)
    study = optuna.load_study(study_name=None, storage=JournalStorage(JournalFileBackend(str(path))))
    ran = [trial for trial in study.trials if trial.user_attrs["purpose"] != "refused"]
    records = [record for record in decision.evidence.records if record.request.kind == "trial"]
    assert [trial.user_attrs["purpose"] for trial in ran] == [record.request.purpose for record in records]
    assert [trial.value for trial in ran] == [record.measurement.samples_per_sec for record in records]
    assert sum(trial.user_attrs["purpose"] == "sampled" for trial in ran) >= 3
    assert study.best_params["worker_threads"] > 2


def test_a_failed_trial_is_a_violated_constraint_of_the_study():
    host = Meddling(LATENT, lambda r: r.kind == "trial" and r.settings.num_workers > 5 and Failure("crash", "no"))
    workload = host.workload(BASELINE)
    search(host, workload, study=(study := Study(build_space({}, workload), 0)))
    assert all(trial.constraints["failed"] == (trial.params["num_workers"] > 5) for trial in study.study.trials)


def test_a_step_that_queues_its_work_hides_the_hand_over():
    evidence = run(dataclasses.replace(LATENT, handover=0.005)).evidence

    def queued(record):
        is_trial = record.request.kind == "trial"
        found = dataclasses.replace(record.measurement, step_seconds=0.001) if is_trial else record.measurement
        return dataclasses.replace(record, measurement=found)

    overlapped = dataclasses.replace(evidence, records=tuple(map(queued, evidence.records)))
    assert [CostModel(each).bound(BASELINE) for each in (evidence, overlapped)] == pytest.approx(
        [64 / 0.025, 64 / 0.02]
    )


def test_a_loop_that_fetches_ahead_gets_a_queue_that_holds_its_group():
    world = World(cpu=0.0005, burst=16)
    found = run(world).settings
    assert found.num_workers * found.prefetch_factor >= 16
    assert true_rate(world, found) > 0.97 * true_rate(world, with_knobs(BASELINE, num_workers=16))


@settings(max_examples=8)
@given(st.floats(12, 60), st.floats(0.004, 0.04))
def test_the_budget_is_kept_and_a_plain_gain_survives_it(budget, latency):
    host = SimulatedHost(World(cores=2, cpu=0.00001, latency=latency / 2))
    decision = run(host.world, host=host, budget=budget)
    assert host.now <= budget
    assert decision.verdict == "faster" or (budget < 30 and decision.is_final)
    if decision.verdict == "faster":
        assert true_rate(host.world, decision.settings) > 1.2 * true_rate(host.world, BASELINE)


def test_a_small_gain_is_not_taken_without_its_pairs():
    evidence = run(SLIGHT).evidence
    unconfirmed = tuple(record for record in evidence.records if record.request.purpose != CONFIRM)
    assert run(SLIGHT).verdict == "faster"
    assert Decision(dataclasses.replace(evidence, records=unconfirmed), is_final=True).verdict == "unchanged"


def test_a_crowded_baseline_gives_way_to_a_leaner_equal():
    world = World(cores=2, cpu=0.002, drift=0.06)
    picks = [run(world, with_knobs(BASELINE, num_workers=16), seed=seed).settings.num_workers for seed in range(20)]
    assert sum(count <= 4 for count in picks) >= 18
