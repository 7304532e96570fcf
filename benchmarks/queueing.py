"""A search of a step that queues its work, beside a search of the same step that waits for it."""

import dataclasses
import statistics
from collections.abc import Iterator

from benchmarks import tuners
from benchmarks.cases import Case, cases
from benchmarks.judge import Judge

_USUAL = ("latency", "short-epochs", "rare-stalls", "slow-step", "jpeg", "queued-step")
_ROUNDS = 2


def _with_sync(case: Case, synchronizes: bool) -> Case:
    return dataclasses.replace(case, step=(case.step[0], case.step[1] | {"synchronizes": synchronizes}))


def _search(case: Case, seed: int) -> tuple[float, float, float]:
    """A search's seconds, the high end of its interval over the low one, and its rate over a real run's."""
    with tuners.searched(case.config(), "--seed", str(seed)) as (found, folder):
        judge, (low, high) = Judge(case, 4.0), found["measured"].get("speedup_interval") or (1, 1)
        real = judge.rate(tuners.result_to_time(judge, found, folder))
    return found["wall"], high / low, found["measured"]["samples_per_sec"] / real


def queueing(seed: int, names: list[str]) -> Iterator[str]:
    """The searches take turns. Each figure is a geometric mean."""
    ratios = []
    for name in names or _USUAL:
        sides = [_with_sync(cases(seed)[name], synchronizes) for synchronizes in (False, True)]
        rounds = [[_search(side, seed) for side in sides] for _ in range(_ROUNDS)]
        queued, waited = (
            [statistics.geometric_mean(figures) for figures in zip(*side, strict=True)]
            for side in zip(*rounds, strict=True)
        )
        ratios.append(queued[0] / waited[0])
        yield (
            f"{name}: {queued[0]:.0f} s queued, {waited[0]:.0f} s synchronised ({ratios[-1]:.2f}); interval "
            f"{queued[1]:.2f}, {waited[1]:.2f}; reported over run {queued[2]:.2f}, {waited[2]:.2f}"
        )
    yield f"Time queued over time synchronised: {statistics.geometric_mean(ratios):.2f}"
