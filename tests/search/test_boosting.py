"""When boosts are tried and kept, on simulated machines."""

import dataclasses
import math

import pytest

from autotune.config.knobs import BOOSTS
from autotune.config.settings import with_knobs
from autotune.measure.records import DataCheck, Failure, Record, mean_rate
from autotune.safety.memory import MemoryBudget
from benchmarks.simulated import SimulatedHost, session_on
from benchmarks.simulator import World
from tests.search.test_simulated import FED, run

BUSY = World(cpu=0.002, cores=2)
WAITING = World(cpu=0.00002, latency=0.01, cores=2)
UNASKED = {name: None for name, row in BOOSTS.items() if not row.on_request}


class BoostedHost(SimulatedHost):
    """Boosts leave `share` of a sample's CPU time, and threads divide its wait."""

    def __init__(self, world, share, answer=None, seed=0):
        super().__init__(world, seed)
        self._plain, self._share, self._answer = world, share, answer or DataCheck()

    def answer(self, request):
        if request.kind == "boosts":
            return Record(request, **{"failure" if isinstance(self._answer, Failure) else "check": self._answer})
        plain, boosts = self._plain, dict(request.settings.boosts)
        faster = {"cpu": plain.cpu * self._share, "latency": plain.latency / boosts.get("fetch_threads", 1)}
        self.world = dataclasses.replace(plain, **faster) if boosts else plain
        return super().answer(request)


def boost(world, share=0.5, allowed=UNASKED, time_left=math.inf, **options):
    host = BoostedHost(world, share, **options)
    plain = run(world, host=host, facts={"boosts": tuple(BOOSTS.keys() - {"indexing"})})
    return session_on(host, plain.evidence, host.now + time_left).search_boosts(plain, allowed)


def test_a_confirmed_gain_is_kept_beside_the_plain_settings():
    best = boost(BUSY).recommendation
    assert dict(best.settings.boosts)["handover"] == "pooled" and not best.plain.boosts
    assert best.verdict == "faster" and best.gain.low < 2 < best.gain.high
    assert best.runs[0].samples_per_sec > 1.7 * best.plain_rate


class RecordingHost(BoostedHost):
    """Recording the device's events takes `recording_share` of each trial's time."""

    recording_share = 0.0

    def _trial(self, request):
        run = super()._trial(request)
        return dataclasses.replace(run, event_seconds=self.recording_share * run.batch_samples / run.samples_per_sec)


@pytest.mark.parametrize(("recording_share", "is_kept"), [(0.01, True), (0.3, False)])
def test_a_gain_that_the_searchs_own_timing_could_explain_is_not_kept(recording_share, is_kept):
    host = RecordingHost(BUSY, share=0.8)
    host.recording_share = recording_share
    plain = run(BUSY, host=host, facts={"boosts": tuple(BOOSTS.keys() - {"indexing"})})
    found = session_on(host, plain.evidence, math.inf).search_boosts(plain, UNASKED)
    assert found.confirmation.gain.low > 1.1 and bool(found.recommendation.settings.boosts) == is_kept


def test_a_machine_that_speeds_up_between_the_two_confirmations_adds_nothing_to_the_gain():
    host = BoostedHost(BUSY, 0.5)
    plain = run(BUSY, host=host, facts={"boosts": tuple(BOOSTS.keys() - {"indexing"})})
    host._plain = dataclasses.replace(BUSY, cpu=BUSY.cpu / 1.4)
    best = session_on(host, plain.evidence, math.inf).search_boosts(plain, UNASKED).recommendation
    assert best.gain.value == pytest.approx(2, 0.1)
    assert mean_rate(best.runs) / mean_rate(best.baseline_runs) == pytest.approx(best.gain.value)


def test_boosts_that_gain_nothing_are_not_kept():
    decisions = [boost(dataclasses.replace(BUSY, drift=0.04), 1.0, seed=seed) for seed in range(12)]
    assert all(each.records and not each.recommendation.settings.boosts for each in decisions)


@pytest.mark.parametrize(("world", "allowed"), [(FED, UNASKED), (WAITING, UNASKED), (BUSY, {})])
def test_none_is_tried_unless_loading_is_the_limit_and_the_config_allows(world, allowed):
    assert not boost(world, allowed=allowed).records


@pytest.mark.parametrize("answer", [DataCheck("It differs."), Failure("crash", "It differs.")])
def test_boosts_may_not_win_unless_their_batches_were_found_equal(answer):
    found = boost(BUSY, answer=answer)
    assert not found.recommendation.settings.boosts and set(found.faults.values()) == {"It differs."}


@pytest.mark.parametrize("seconds", [1, 4, 6, 8])
def test_the_budget_holds_and_unconfirmed_boosts_are_dropped(seconds):
    found = boost(BUSY, 0.93, time_left=seconds)
    assert sum(record.seconds for record in found.records) <= seconds
    assert not found.recommendation.settings.boosts or len(found.confirmation.pairs) >= 2


def test_threads_are_advised_and_used_only_if_named():
    assert boost(WAITING).threads_would_pay and not boost(BUSY).threads_would_pay
    found = boost(WAITING, 1.0, UNASKED | {"fetch_threads": (4, 32)})
    assert dict(found.recommendation.settings.boosts)["fetch_threads"] == 32
    assert found.recommendation.settings.num_workers <= found.recommendation.plain.num_workers / 4


def test_pools_count_as_memory_and_not_as_dev_shm():
    found = boost(BUSY)
    plain = with_knobs(found.recommendation.plain, num_workers=4)
    ours, theirs = (
        MemoryBudget(found.evidence).needs(s, spare=False) for s in (with_knobs(plain, handover="pooled"), plain)
    )
    assert ours.memory > theirs.memory and ours.shared_memory == 0 < theirs.shared_memory
