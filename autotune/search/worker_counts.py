"""The phase for a loader whose trainer starts its workers: measure other counts, for the user to set in the trainer."""

import dataclasses
import math
from collections.abc import Iterator

from autotune.config.settings import Settings, with_knobs
from autotune.measure.evidence import COUNT_CONFIRM, COUNTED, Evidence
from autotune.measure.records import Request, mean_rate
from autotune.search.boosts import BoostSearch
from autotune.search.comparison import Estimate
from autotune.search.confirmation import USUAL_PAIRS, Confirmation, trial_seconds
from autotune.search.cost_model import EQUAL, WAITING_SHARE
from autotune.search.plan import FIRST_REACH, trial_request
from autotune.search.ranking import WORTHWHILE, Ranking
from autotune.search.session import Session

_MAX_COUNTS = 4


@dataclasses.dataclass(frozen=True)
class WorkerCounts:
    """What other worker counts gave. `gain` is that of the `best` one, if it was confirmed."""

    rates: dict[int, float]  # samples/s by count, the trainer's own included
    best: int
    gain: Estimate | None


def measure_worker_counts(session: Session, boosts: BoostSearch, own: Settings) -> WorkerCounts | None:
    """Time the settings `own` with other worker counts. None if they leave nothing to gain, or there is no time."""
    evidence, probe = boosts.evidence, boosts.evidence.probe(own.batch_size)
    if not probe or mean_rate(evidence.runs(own)) > (1 - WORTHWHILE) * probe.samples_per_sec:
        return None

    def run(request: Request | None) -> bool:
        nonlocal evidence
        has_time = session.limit - session.clock() > trial_seconds(evidence)
        if later := request and has_time and session.run(request, evidence):
            evidence = later
        return bool(later)

    tried: list[Settings] = []
    while len(tried) < _MAX_COUNTS and (settings := next(_untried(boosts, evidence, own, tried), None)):
        tried.append(settings)
        if not run(trial_request(Ranking(evidence), settings, COUNTED)):
            break
    rates = {each: mean_rate(runs) for each in (own, *tried) if (runs := evidence.runs(each))}
    if len(rates) < 2:
        return None
    top = max(rates.values())
    best = min((each for each in rates if rates[each] > (1 - EQUAL) * top), key=lambda each: each.num_workers)
    gain = None
    if rates[best] > (1 + WORTHWHILE) * rates[own]:
        while run(Confirmation(Ranking(evidence), best, own, COUNT_CONFIRM, max_pairs=USUAL_PAIRS).next()):
            pass
        confirmation = Confirmation(Ranking(evidence), best, own, COUNT_CONFIRM, is_final=True)
        gain = confirmation.gain if confirmation.is_faster else None
        rates |= {each: mean_rate(runs) for each in (best, own) if (runs := confirmation.runs(each))}
    return WorkerCounts({each.num_workers: rate for each, rate in rates.items()}, best.num_workers, gain)


def _untried(boosts: BoostSearch, evidence: Evidence, own: Settings, tried: list[Settings]) -> Iterator[Settings]:
    """Yield the cost model's count, one for each core, and twice the most while the loop waits beside idle cores."""
    ranking = boosts.ranking_for(own)

    def fits(settings: Settings) -> bool:
        return not ranking.policy.memory.shortage(settings)

    most = max(FIRST_REACH, math.ceil(2 * evidence.cores))
    predicted = ranking.model.best((with_knobs(own, num_workers=count) for count in range(1, most + 1)), fits)
    counts = [predicted.num_workers if predicted else 1, max(1, round(evidence.cores))]
    for settings in sorted([own, *tried], key=lambda each: each.num_workers)[-1:]:
        for run in evidence.runs(settings)[-1:]:
            if evidence.starved_share(run) > WAITING_SHARE and not evidence.cores_full(run):
                counts.append(2 * settings.num_workers or 1)
    offered = (with_knobs(own, num_workers=count) for count in counts)
    return (each for each in offered if each != own and each not in tried and fits(each))
