import os

import pytest

from autotune import ConfigError
from tests.conftest import FORK, WORKLOADS, linux_only, ref


def test_one_host_serves_many_trials_and_measures_each(project):
    with project.host(ref("Noting", ms=10)) as host:
        ceiling, one, four = host.measure("probe", num_workers=1), *(host.measure(num_workers=n) for n in (1, 4))
    assert one.samples_per_sec * 1.5 < four.samples_per_sec
    assert one.samples_per_sec < 101 and ceiling.samples_per_sec < 401  # what the sleeps allow
    assert one.data_wait > 0.5 and one.epoch_start > 0.04
    assert one.cpu_cores > 0 and one.memory > 2**20 and one.batch_bytes == 4 * 16
    assert sum(one.loads.blocked) > sum(one.loads.cpu)
    assert one.gpu_busy is one.gpu_memory is None
    assert len(project.marks("builds")) == 1
    assert len(set(project.marks("reads"))) == len(project.marks("reads"))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_every_trial_sets_both_thread_knobs(project, context):
    with project.host(ref("ThreadCounts", note=True), loader={"multiprocessing_context": context}) as host:
        host.measure(num_workers=0, intra_op_threads=3)
        host.measure(num_workers=2, intra_op_threads=3, worker_threads=1)
        host.measure(num_workers=1, intra_op_threads=1, worker_threads=3)
    counts = {line if line[0] != "0" else line[:5] for line in project.marks("counts")}
    assert counts == {"0 3 3", "2 1 1 1", "1 1 3 3"}


def test_samples_are_counted_from_the_indices_or_by_the_configs_function(project):
    loader = {"batch_size": 4, "collate_fn": f"{WORKLOADS}:time_major"}
    with project.local(loader=loader) as host:
        assert host.measure().batch_samples == 4
    with project.local(loader=loader, count_samples=f"{WORKLOADS}:count_tokens") as host:
        assert host.measure().batch_samples == 200


def test_a_step_that_spoils_its_batch_can_be_replayed(project):
    with project.local(step=ref("spoiling_step"), loader={"collate_fn": f"{WORKLOADS}:as_mapping"}) as host:
        assert host.measure("probe", num_workers=1).samples_per_sec > 0


def test_persistence_is_measured_from_the_second_epoch(project):
    with project.local(ref("Epochal", start_ms=800)) as host:
        fresh, kept = (host.measure(num_workers=2, persistent_workers=each) for each in (False, True))
    assert fresh.epoch_start > 0.8 > kept.epoch_start
    assert kept.samples_per_sec > 1.5 * fresh.samples_per_sec


def test_short_and_endless_streams_are_measured(project):
    for length in (30, None):
        with project.local(ref("Stream", split="good", length=length, ms=2)) as host:
            for persistent in (False, True):
                assert 3 < host.measure(num_workers=2, persistent_workers=persistent).batch_samples <= 4


@pytest.mark.parametrize(
    ("dataset", "starts"), [(ref("SharedHandle", how="lazy"), 2), (ref("GlobalCache"), 2), (ref("Slow"), 1)]
)
def test_workers_never_inherit_what_a_trial_without_workers_left(project, dataset, starts):
    with project.host(dataset, loader=FORK) as host:
        hosts = set()
        for workers in (2, 0, 2):
            host.measure(num_workers=workers)
            hosts.add(host.runner.hosts.launch())
    assert len(hosts) == starts
    assert not project.marks("inherited")


def test_a_trial_ends_without_leaving_a_lock_held(project):
    with project.host(ref("SharedHandle", how="locked"), loader=FORK) as host:
        assert all(host.ask("trial", num_workers=4).measurement for _ in range(3))


@linux_only
def test_workers_that_copy_a_python_list_are_seen_to_grow(project):
    grown = {}
    for array in (False, True):
        with project.host(ref("Listed", array=array), loader=FORK | {"batch_size": 128, "shuffle": True}) as host:
            # On a busy machine a short trial has too few looks at the worker for a slope.
            slopes = (host.measure(num_workers=1, seconds=seconds).loads.copied for seconds in (1, 4, 16))
            grown[array] = next(slope for slope in slopes if slope is not None), host.workload.object_bytes
    assert grown[False][0] > 128 * 1000 > grown[True][0]
    assert grown[False][1] > 1.5 * grown[True][1]


def test_only_the_knobs_that_a_factory_takes_are_tunable(project):
    with project.local(loader={"_target_": f"{WORKLOADS}:Wrapper", "batch_size": 4}) as host:
        assert set(host.workload.tunable) == {"batch_size", "num_workers", "intra_op_threads", "worker_threads"}
        assert host.measure(num_workers=2).loads.count > 0


@pytest.mark.parametrize(
    ("where", "dataset", "loader", "words"),
    [
        ("local", ref("Slow", length=0), {}, "dataset: is empty"),
        ("host", ref("Slow", length=3), {"batch_size": 4, "drop_last": True}, "no batches"),
        ("local", ref("Stream", split="good"), {"shuffle": True}, "loader.shuffle"),
        ("host", "no_such_package.data:make", {}, "no module"),
    ],
)
def test_faults_that_show_only_once_the_code_runs_are_config_faults(project, where, dataset, loader, words):
    with pytest.raises(ConfigError, match=words), getattr(project, where)(dataset, loader=loader) as host:
        host.ask("trial")


def test_ranks_run_in_step_on_their_own_shards_and_ones_failure_ends_the_trial_for_all(project):
    with project.host(ref("Noting", ms=1), ranks=2, step=ref("reducing_step", failing_rank=1)) as host:
        assert "only this rank fails" in host.ask("trial", batch_size=8).failure.message
        found = host.measure(num_workers=1)
        assert (host.workload.world, host.workload.machine.ranks_per_node) == (2, 2)
    period = found.step_seconds / (1 - found.data_wait)
    assert found.samples_per_sec == pytest.approx(2 * 4 / period, rel=0.2)
    reads = [tuple(map(int, line.split())) for line in project.marks("reads")]
    assert {(rank, index % 2) for rank, index in reads} == {(0, 0), (1, 1)}


@linux_only
def test_trials_share_the_cpus_with_the_shells_other_programs_and_miss_its_ctrl_c(project):
    with project.host():
        (pid,) = map(int, project.marks("builds"))
        assert os.getsid(pid) == os.getsid(0) and os.getpgid(pid) != os.getpgid(0)
