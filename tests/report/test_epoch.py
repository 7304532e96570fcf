"""A script's whole epoch, from simulated stages."""

import dataclasses

import pytest

from autotune.measure.records import EpochSurvey, LoaderGroup, LoaderInfo
from autotune.report import wording
from autotune.report.outcome import conclude
from autotune.search.stages import OtherLoaders, RestOfEpoch
from benchmarks.simulator import true_rate
from tests.search.test_simulated import BASELINE, FED, LATENT, run

TRAINING, VALIDATION = (
    LoaderGroup((LoaderInfo("A, shuffled, no. 1"),)),
    LoaderGroup((LoaderInfo("A, in order, no. 1"),), trains=False),
)


def outcome_of(project, main, other):
    decision = run(main, dataclasses.replace(BASELINE, num_workers=1 if main is FED else 2), facts={"stage": TRAINING})
    return conclude(
        project.configure(command="python train.py"), decision, RestOfEpoch(EpochSurvey(rest=30.0), (other,))
    )


def test_a_gain_in_validation_alone_is_a_gain_of_the_whole_epoch(project):
    validation = run(LATENT)
    found = outcome_of(project, FED, OtherLoaders(VALIDATION, validation))
    training = FED.epoch / true_rate(FED, found.settings) + 30
    before, after = (training + LATENT.epoch / true_rate(LATENT, each) for each in (BASELINE, validation.settings))
    assert found.epoch.speedup == pytest.approx(before / after, rel=0.05)
    assert found.speedup is None and wording.headline(found).startswith("Faster outside training")
    assert found.profile.workload["loaders"][1]["settings"]["num_workers"] == validation.settings.num_workers


def test_the_rate_of_two_training_stages_is_that_of_both(project):
    second = run(LATENT)
    found = outcome_of(project, FED, OtherLoaders(dataclasses.replace(VALIDATION, trains=True), second))
    seconds = FED.epoch / true_rate(FED, found.settings) + LATENT.epoch / true_rate(LATENT, second.settings)
    assert found.measured.samples_per_sec == pytest.approx((FED.epoch + LATENT.epoch) / seconds, rel=0.05)
    low, high = found.measured.speedup_interval
    assert 1 < low < found.speedup < high


def test_threads_that_slow_the_whole_epoch_leave_the_baseline(project):
    validation = run(dataclasses.replace(FED, step_fixed=1.0))
    untuned = dataclasses.replace(validation.runs(validation.settings)[0], epoch_seconds=100.0)
    found = outcome_of(project, LATENT, OtherLoaders(VALIDATION, validation, untuned))
    assert (found.measured.verdict, found.settings) == ("unchanged", BASELINE)
    assert "thread count" in found.notes[0] and len(found.profile.workload["loaders"]) == 1
