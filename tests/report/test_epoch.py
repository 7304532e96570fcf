"""A script's whole epoch, on simulated machines."""

import dataclasses

import pytest

from autotune.measure.records import EpochSurvey, LoaderGroup, Record
from autotune.profiles.identity import LoaderInfo
from autotune.report import wording
from autotune.report.outcome import conclude
from autotune.search.run import search_after_knobs
from benchmarks.simulated import SimulatedHost, session_on
from benchmarks.simulator import true_rate
from tests.search.test_simulated import BASELINE, FED, LATENT, run

TRAINING = LoaderGroup((LoaderInfo("A, shuffled, no. 1"),))
REST = 30.0  # seconds of each epoch in which no loader is read


class ScriptHost(SimulatedHost):
    """A script with a second loader, which is the world `other`."""

    def __init__(self, world, other, trains):
        super().__init__(world)
        seconds = other.epoch / true_rate(other, BASELINE)
        self._other = other
        self._group = LoaderGroup((LoaderInfo("A, in order, no. 1"),), trains=trains, seconds=seconds, wait=0.5)

    def answer(self, request):
        if request.kind == "survey":
            return Record(request, survey=EpochSurvey((self._group,), rest=REST))
        return super().answer(request)

    def select(self, selection, until):
        self.world = self._other
        return dataclasses.replace(self.workload(BASELINE), loader_group=selection.loader_group)


def searched(project, host, baseline, candidates=None):
    knobs = run(host.world, baseline, candidates, host=host, facts={"loader_group": TRAINING})
    config = project.configure(command="python train.py", search={"boost": False})
    return conclude(search_after_knobs(session_on(host, knobs.evidence), host, config, knobs))


def test_a_gain_in_validation_alone_is_a_gain_of_the_whole_epoch(project):
    found = searched(project, ScriptHost(FED, LATENT, trains=False), dataclasses.replace(BASELINE, num_workers=1))
    tuned = found.epoch.parts[1].settings
    training = FED.epoch / true_rate(FED, found.settings) + REST
    before, after = (training + LATENT.epoch / true_rate(LATENT, each) for each in (BASELINE, tuned))
    assert found.epoch.speedup == pytest.approx(before / after, rel=0.05)
    assert wording.headline(found).startswith("Faster outside training")
    assert found.profile.workload["loaders"][1]["settings"]["num_workers"] == tuned.num_workers
    # The training loader's own figures claim nothing.
    assert found.speedup is None and found.measured.speedup_interval is None


def test_the_rate_of_two_training_loaders_is_that_of_both(project):
    found = searched(project, ScriptHost(FED, LATENT, trains=True), dataclasses.replace(BASELINE, num_workers=1))
    second = found.epoch.parts[1].settings
    seconds = FED.epoch / true_rate(FED, found.settings) + LATENT.epoch / true_rate(LATENT, second)
    assert found.measured.samples_per_sec == pytest.approx((FED.epoch + LATENT.epoch) / seconds, rel=0.05)
    low, high = found.measured.speedup_interval
    assert 1 < low < found.speedup < high


def test_threads_that_slow_the_whole_epoch_leave_the_baseline(project):
    class NeedsThreads(ScriptHost):
        def _trial(self, request):
            found = super()._trial(request)
            is_slowed = self.world is self._other and request.purpose != "own threads"
            return dataclasses.replace(found, epoch_seconds=found.epoch_seconds * (100 if is_slowed else 1))

    baseline = dataclasses.replace(BASELINE, intra_op_threads=4)
    found = searched(project, NeedsThreads(LATENT, FED, trains=False), baseline, {"intra_op_threads": (1,)})
    assert (found.measured.verdict, found.settings) == ("unchanged", baseline)
    assert "thread count" in " ".join(found.notes) and len(found.profile.workload["loaders"]) == 1
