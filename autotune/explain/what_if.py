"""What a run would gain if one of its costs were less, once it is tuned again."""

import dataclasses
import math

from autotune.explain.run import Run
from autotune.settings import changed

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


def batch_of(run: Run) -> Batch:
    load, costs = run.load, run.costs
    sending, handover = load.sending, min(run.loop.handover, costs.handover)
    if not run.settings.num_workers:
        sending, handover = costs.worker_cpu - (costs.load - costs.blocked), costs.handover
    return Batch(run.step_wall, run.step_cpu, run.loop.sampler, load.cpu, load.blocked, sending, handover)


def _period(run: Run, batch: Batch) -> float:
    """With the better of workers and none, where each is allowed."""
    evidence, settings, loop = run.evidence, run.settings, batch.step + batch.sampler

    def may_have(workers: int) -> bool:
        is_offered = workers in evidence.space.options["num_workers"]
        is_allowed = is_offered and run.ranking.constraints.allows(changed(settings, num_workers=workers))
        return is_allowed or bool(workers) == bool(settings.num_workers)

    # Beside idle cores and a waiting loop, something else has kept the workers from being more.
    is_held = settings.num_workers and not run.is_full and run.waits
    cores, in_worker = max(1.0, evidence.cores - run.taken), batch.cpu + batch.sending
    with_workers = max(
        loop + batch.handover,
        (batch.step_cpu + batch.sampler + in_worker + batch.handover / 2) / cores,
        (in_worker + batch.blocked) / settings.num_workers if is_held else 0.0,
    )
    alone = loop + batch.cpu + batch.blocked
    return min(with_workers if may_have(1) else math.inf, alone if may_have(0) else math.inf)


def gain_from(run: Run, mended: Batch) -> float:
    """A multiple of the run's rate. What lies beyond the step is scaled to what the run really lost."""
    now = batch_of(run)
    before, after = _period(run, now) - now.step, _period(run, mended) - mended.step
    scale = min(_MOST_OFF, max(1 / _MOST_OFF, (run.period - now.step) / max(before, 1e-9)))
    steady = (now.step + scale * before) / max(mended.step + scale * after, 1e-7)
    return max(1.0, of_the_whole(steady, 1 - run.found.start_share))


def of_the_whole(gain: float, share: float) -> float:
    """The gain of something of which `share` gains `gain`."""
    return 1 / (1 - share + share / gain)
