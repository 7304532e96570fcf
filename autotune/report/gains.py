"""Estimate what a run would gain if one of its costs were smaller, once it is tuned again."""

import dataclasses

from autotune.config.settings import with_knobs
from autotune.report.analysis import RunAnalysis
from autotune.search.cost_model import CHEAPER_IN_PLACE

_MAX_MISFIT = 1.5  # the factor by which a run may be slower or faster than its costs explain


@dataclasses.dataclass(frozen=True)
class BatchTimes:
    """The seconds of one batch. The last two are paid only with workers: in a worker, and in the training process."""

    step: float
    step_cpu: float
    sampler: float
    cpu: float
    blocked: float
    sending: float
    handover: float


def batch_times(run: RunAnalysis) -> BatchTimes:
    """Return a run's present times, which a finding then changes and passes to `gain_from`."""
    load, costs = run.load, run.costs
    sending, handover = load.sending, min(run.loop.handover, costs.handover)
    if not run.settings.num_workers:
        sending, handover = costs.sending, costs.handover
    return BatchTimes(run.step_wall, run.step_cpu, run.loop.sampler, load.cpu, load.blocked, sending, handover)


def _with_workers(run: RunAnalysis, batch: BatchTimes) -> float:
    """Return the seconds per batch with as many workers as are useful."""
    # Beside idle cores and a waiting loop, something else has kept the workers from being more.
    is_held = run.settings.num_workers and not run.is_full and run.waits
    cores, in_worker = max(1.0, run.evidence.cores - run.cores_taken), batch.cpu + batch.sending
    return max(
        batch.step + batch.sampler + batch.handover,
        (batch.step_cpu + batch.sampler + in_worker + batch.handover / 2) / cores,
        (in_worker + batch.blocked) / run.settings.num_workers if is_held else 0.0,
    )


def _alone(run: RunAnalysis, batch: BatchTimes) -> float:
    """Return the seconds per batch without workers."""
    cpu = batch.cpu * (CHEAPER_IN_PLACE if run.settings.num_workers else 1)
    return batch.step + batch.sampler + cpu + batch.blocked


def gain_from(run: RunAnalysis, mended: BatchTimes) -> float:
    """Return the gain if a batch had the `mended` times, with the better of workers and none if both are allowed."""
    now, count = batch_times(run), run.settings.num_workers
    same, other = (_with_workers, _alone) if count else (_alone, _with_workers)
    before, after = same(run, now) - now.step, same(run, mended) - mended.step
    switched = with_knobs(run.settings, num_workers=int(not count))
    is_offered = switched.num_workers in run.evidence.space.options["num_workers"]
    if is_offered and run.ranking.policy.allows(switched):
        # The search found the other way no faster, whatever its costs say.
        found_slower = max(1.0, before / max(other(run, now) - now.step, 1e-9))
        after = min(after, found_slower * (other(run, mended) - mended.step))
    # What lies beyond the step is scaled to what the run really lost.
    scale = min(_MAX_MISFIT, max(1 / _MAX_MISFIT, (run.period - now.step) / max(before, 1e-9)))
    steady = (now.step + scale * before) / max(mended.step + scale * after, 1e-7)
    return max(1.0, overall_gain(steady, 1 - run.found.start_share))


def overall_gain(gain: float, share: float) -> float:
    """Return the gain of a whole run if the `share` of its time gains `gain`."""
    return 1 / (1 - share + share / gain)
