"""A search's probes and trials of a step that queues its work."""

import gc

import pytest
import torch

from autotune.safety.policy import PINNING
from benchmarks.accelerator import device
from tests.accelerator import workloads
from tests.accelerator.conftest import on_device, simulated_only
from tests.conftest import FEW_KNOBS


def ref(name, **arguments):
    return {"_target_": f"tests.accelerator.workloads:{name}", **arguments}


def loader(collate=None, **knobs):
    return {"batch_size": 4} | knobs | ({"collate_fn": ref(collate)["_target_"]} if collate else {})


@on_device
def test_a_loop_that_runs_ahead_is_timed_by_the_device(project):
    with project.local(ref("Rows"), step=ref("step", ms=100)) as host:
        probe, trial = host.measure("probe", num_workers=1), host.measure(num_workers=1)
    # The loop itself is done with its first steps at once.
    for measured in (probe, trial):
        assert measured.steady_per_sec < 1.1 * 4 / 0.1 and measured.error < 0.15
        assert measured.on_gpu and measured.gpu_busy > 0.7 and measured.gpu_memory
    assert trial.steady_per_sec > 0.7 * 4 / 0.1 and 0 < trial.event_seconds < 0.05


@on_device
def test_a_starved_gpu_reads_less_busy(project):
    with project.local(ref("Rows", ms=10), step=ref("step", ms=10)) as host:
        starved = host.measure(num_workers=1)
    assert 0.02 < starved.gpu_busy < 0.5


@pytest.mark.parametrize(("kind", "at"), [("probe", 10), ("trial", 10)])
@on_device
def test_a_pause_stays_out_of_the_rate(project, kind, at):
    with project.local(ref("Rows"), step=ref("step", ms=20, habit="pauses", from_step=at)) as host:
        measured = host.measure(kind, num_workers=1)
    assert measured.seconds < 2 and measured.steady_per_sec > 0.4 * 4 / 0.02


@on_device
def test_new_workers_leave_the_garbage_with_events_alone(project):
    step = ref("step", ms=2, habit="leaves events")
    with project.local(ref("Rows"), step=step, loader=loader(num_workers=1)) as host:
        host.measure("probe", num_workers=1)
        for kind, workers in (("trial", 1), ("trial", 2), ("inspect", 2), ("check", 2)):
            gc.collect()
            workloads.EventInCycle()
            assert host.ask(kind, num_workers=workers).failure is None
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("collate", "habit", "reason"),
    [
        ("with_positions", "", "cannot be pinned"),
        ("labelled", "", "Pinning changes a batch"),
        (None, "zeroes", "in place"),
        (None, "zeroes in numpy", "in place"),
        (None, "captures", "CUDA graph"),
    ],
)
@on_device
def test_the_first_probe_rules_pinning_out_and_still_gives_a_ceiling(project, collate, habit, reason):
    with project.local(ref("Rows"), step=ref("step", habit=habit), loader=loader(collate)) as host:
        record = host.ask("probe", num_workers=1, pin_memory=True)
    assert record.measurement, record.failure
    assert [reason in each.reason for each in record.constraints if each.against == PINNING] == [True]


@on_device
def test_a_batch_that_cannot_be_pinned_is_tuned_without_pinning(project):
    keys = {"loader": loader("with_positions", num_workers=1), "search": FEW_KNOBS}
    with project.local(ref("Rows", ms=10), step=ref("step"), **keys) as host:
        outcome = host.search_knobs()
    assert (outcome.settings.num_workers, outcome.settings.pin_memory) == (4, False)
    assert any("A batch cannot be pinned" in note for note in outcome.notes)
    assert not outcome.evidence.failures and not any(settings.pin_memory for settings, _ in outcome.evidence.trials)


@pytest.mark.parametrize("is_default_device", [False, True])
@on_device
def test_batches_on_the_device_stay_in_the_training_process(project, is_default_device):
    if is_default_device:
        torch.set_default_device(device().NAME)
    with project.local(ref("OnDevice", ms=2), step=ref("step"), search=FEW_KNOBS) as host:
        outcome = host.search_knobs()
    assert (outcome.settings.num_workers, outcome.settings.pin_memory) == (0, False)
    assert outcome.evidence.probes and not any("generator" in each.message for _, each in outcome.evidence.failures)
    assert not any("SSD" in (finding.next_step or "") for finding in outcome.findings), outcome.findings


@on_device
def test_pinning_that_changes_its_batch_in_place_is_timed_on_one_that_is_not_pinned(project):
    with project.local(ref("Rows"), step=ref("step"), loader=loader("SelfPinning")) as host:
        assert host.measure("probe", num_workers=1, pin_memory=True).pinning >= 0.02


@simulated_only
@on_device
def test_pinned_blocks_last_from_trial_to_trial_until_the_batch_size_changes(project):
    with project.local(ref("Rows"), step=ref("step", ms=5), search={"batch_size": [2, 4]}) as host:
        host.measure(num_workers=2, prefetch_factor=8, pin_memory=True)
        host.measure(num_workers=1)
        mapped, held = device().pinned_mappings(), device().pinned_bytes()
        host.measure(num_workers=1, pin_memory=True)
        assert 0 < mapped == device().pinned_mappings()
        host.measure(num_workers=1, batch_size=2)
        assert device().pinned_bytes() < held
