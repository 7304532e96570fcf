"""`autotune.metrics()`: the training loader's recent figures, for any logger."""

from autotune.live_run.live_loader import LiveLoader
from autotune.live_run.run import LiveRun
from autotune.measure.batch_timer import IntervalStats


def recent_metrics(run: LiveRun) -> dict[str, float]:
    """Return the figures of the training loader's latest intervals, or nothing before the first has ended."""
    if not (loaders := run.loaders):
        return {}
    # A source's wait is the loop's own, whatever loaders are behind it.
    loader = next((each for each in loaders if each.trains and not each.is_loader), loaders[0])
    stats = sum((each.stats for each in list(loader.latest_intervals)), IntervalStats())
    if not stats.steps:
        return {}
    batches, settings = stats.batches + stats.starts, loader.timer.settings or loader.current
    # Each epoch's last step, and a step that paused, are not timed.
    seconds = batches * stats.mean_step + stats.wait + stats.restart
    figures = {
        "data_wait": min(1.0, stats.lost / seconds) if loader.is_wait_known else None,
        "samples_per_sec": run.world * batches * loader.batch_samples / seconds,
        "gpu_busy": stats.gpu.ratio or None,
        "num_workers": settings.num_workers if loader.is_loader else None,
        "prefetch_factor": settings.prefetch_factor,
    }
    if isinstance(loader, LiveLoader):
        figures |= {"speedup": loader.tuner.gain.value, "cache_hits": loader.cache.hit_share}
    return {f"autotune/{name}": value for name, value in figures.items() if value is not None}
