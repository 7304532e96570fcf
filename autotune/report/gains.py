"""What a run would gain if one of its costs were less, once it is tuned again."""

import dataclasses

from autotune.config.settings import with_knobs
from autotune.report.analysis import RunAnalysis
from autotune.search.cost_model import CHEAPER_IN_PLACE

_MOST_OFF = 1.5  # the factor by which a run may be slower or faster than its costs explain


@dataclasses.dataclass(frozen=True)
class Batch:
    """Seconds. The last two are paid only with workers: in one of them, and in the training process."""

    step: float
    step_cpu: float
    sampler: float
    cpu: float
    blocked: float
    sending: float
    handover: float


def batch_of(run: RunAnalysis) -> Batch:
    load, costs = run.load, run.costs
    sending, handover = load.sending, min(run.loop.handover, costs.handover)
    if not run.settings.num_workers:
        sending, handover = costs.worker_cpu - (costs.load - costs.blocked), costs.handover
    return Batch(run.step_wall, run.step_cpu, run.loop.sampler, load.cpu, load.blocked, sending, handover)


def _with_workers(run: RunAnalysis, batch: Batch) -> float:
    # Beside idle cores and a waiting loop, something else has kept the workers from being more.
    is_held = run.settings.num_workers and not run.is_full and run.waits
    cores, in_worker = max(1.0, run.evidence.cores - run.taken), batch.cpu + batch.sending
    return max(
        batch.step + batch.sampler + batch.handover,
        (batch.step_cpu + batch.sampler + in_worker + batch.handover / 2) / cores,
        (in_worker + batch.blocked) / run.settings.num_workers if is_held else 0.0,
    )


def _alone(run: RunAnalysis, batch: Batch) -> float:
    cpu = batch.cpu * (CHEAPER_IN_PLACE if run.settings.num_workers else 1)
    return batch.step + batch.sampler + cpu + batch.blocked


def gain_from(run: RunAnalysis, mended: Batch) -> float:
    """A multiple of the run's rate, with the better of workers and none where both are allowed."""
    now, count = batch_of(run), run.settings.num_workers
    same, other = (_with_workers, _alone) if count else (_alone, _with_workers)
    before, after = same(run, now) - now.step, same(run, mended) - mended.step
    switched = with_knobs(run.settings, num_workers=int(not count))
    is_offered = switched.num_workers in run.evidence.space.options["num_workers"]
    if is_offered and run.ranking.constraints.allows(switched):
        # The search found the other way no faster, whatever its costs say.
        found_slower = max(1.0, before / max(other(run, now) - now.step, 1e-9))
        after = min(after, found_slower * (other(run, mended) - mended.step))
    # What lies beyond the step is scaled to what the run really lost.
    scale = min(_MOST_OFF, max(1 / _MOST_OFF, (run.period - now.step) / max(before, 1e-9)))
    steady = (now.step + scale * before) / max(mended.step + scale * after, 1e-7)
    return max(1.0, of_the_whole(steady, 1 - run.found.start_share))


def of_the_whole(gain: float, share: float) -> float:
    """The gain of something of which `share` gains `gain`."""
    return 1 / (1 - share + share / gain)
