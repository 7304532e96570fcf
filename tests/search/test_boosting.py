"""When boosts are tried and kept, on simulated machines."""

import dataclasses
import math

import pytest

from autotune.config.knobs import BOOSTS
from autotune.config.settings import with_knobs
from autotune.measure.records import DataCheck, Failure, Record
from autotune.safety.memory import MemoryBudget
from autotune.search.boosts import Boosting
from autotune.search.loop import Deadlines, search_boosts
from autotune.search.runner import Progress
from autotune.search.study import Study
from benchmarks.simulated import SimulatedHost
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
    deadlines = Deadlines(host.now + time_left, host.now + time_left, lambda: host.now)
    return search_boosts(host, Boosting.after(plain, allowed), Study(plain.evidence.space, 0), deadlines, Progress())


def test_a_confirmed_gain_is_kept_beside_the_plain_settings():
    decision = boost(BUSY)
    assert dict(decision.settings.boosts)["handover"] == "pooled" and not decision.plain.settings.boosts
    assert decision.verdict == "faster" and decision.gain.interval[0] < 2 < decision.gain.interval[1]
    assert decision.runs(decision.settings)[0].samples_per_sec > 1.7 * decision.plain_rate


def test_boosts_that_gain_nothing_are_not_kept():
    decisions = [boost(dataclasses.replace(BUSY, drift=0.04), 1.0, seed=seed) for seed in range(12)]
    assert all(each.records and each.settings == each.plain.settings for each in decisions)


@pytest.mark.parametrize(("world", "allowed"), [(FED, UNASKED), (WAITING, UNASKED), (BUSY, {})])
def test_none_is_tried_unless_loading_is_the_limit_and_the_config_allows(world, allowed):
    assert not boost(world, allowed=allowed).records


@pytest.mark.parametrize("answer", [DataCheck("It differs."), Failure("crash", "It differs.")])
def test_boosts_may_not_win_unless_their_batches_were_found_equal(answer):
    decision = boost(BUSY, answer=answer)
    assert not decision.settings.boosts and set(decision.plan.faults.values()) == {"It differs."}


@pytest.mark.parametrize("seconds", [1, 4, 6, 8])
def test_the_budget_holds_and_unconfirmed_boosts_are_dropped(seconds):
    decision = boost(BUSY, 0.93, time_left=seconds)
    assert sum(record.seconds for record in decision.records) <= seconds
    assert not decision.settings.boosts or len(decision.won.pairs) >= 2


def test_threads_are_advised_and_used_only_if_named():
    assert boost(WAITING).plan.threads_would_pay and not boost(BUSY).plan.threads_would_pay
    decision = boost(WAITING, 1.0, UNASKED | {"fetch_threads": (4, 32)})
    assert dict(decision.settings.boosts)["fetch_threads"] == 32
    assert decision.settings.num_workers <= decision.plain.settings.num_workers / 4


def test_pools_count_as_memory_and_not_as_dev_shm():
    decision = boost(BUSY)
    plain = with_knobs(decision.plain.settings, num_workers=4)
    ours, theirs = (
        MemoryBudget(decision.evidence).needs(s, spare=False) for s in (with_knobs(plain, handover="pooled"), plain)
    )
    assert ours.memory > theirs.memory and ours.shared_memory == 0 < theirs.shared_memory
