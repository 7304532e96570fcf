"""Findings about the user's own code, each with the place, the cost, the gain and any fix that is supported."""

import collections
import dataclasses
from collections.abc import Iterator

from autotune.config.settings import cache_scope, restarts_workers, with_knobs
from autotune.measure.records import (
    CACHE,
    COLLATE,
    DECODING,
    READING,
    TRANSFORM,
    Hotspot,
    LoadingProfile,
    format_place,
    hotspots_by_stage,
    merge_hotspots,
)
from autotune.report.analysis import BatchTimes, RunAnalysis, batch_times, gain_from
from autotune.report.findings import Finding, format_bytes, format_seconds
from autotune.report.time_breakdown import scaled_hotspots

WORTH_ADVICE = 1.1  # the least gain for which the user's code gets advice
CODE_KINDS = ("collate", "decoding", "reading", "rows", "threads", "transform", "views")  # of `loading_findings`
_MIN_SHARE = 0.15  # of loading
_SLOW_START = 0.1  # of the epoch
_TINY_SAMPLE, _MANY_ROWS = 3e-5, 128  # seconds and samples, where the cost is Python's for each row
_IN_THREADS = 0.3  # of loading's CPU time
_OVERREAD = 4  # bytes that are read for each that is used, and likewise for those that are handed over
_SLOW_FIRST = 10  # times a later sample
_CHUNKED = ("h5py", "netCDF4", "zarr")
_IMAGES = ("PIL", "cv2", "imageio", "simplejpeg", "torchvision", "turbojpeg")
_OPENS = ("__init__", "open", "connect")  # and names that begin so


def loop_findings(run: RunAnalysis) -> Iterator[Finding]:
    """Yield findings on what the training process itself spends, which no number of workers can take over."""
    loop, now = run.loop, batch_times(run)
    if loop.collecting:
        step = {name: max(0.0, getattr(now, name) - loop.collecting) for name in ("step", "step_cpu")}
        text = (
            f"It takes {format_seconds(loop.collecting)} of each step's {format_seconds(run.measurement.step_seconds)}"
        )
        advice = "Call gc.collect() once an epoch at most, and gc.freeze() once the data and the model are built."
        gain = gain_from(run, dataclasses.replace(now, **step))
        title, text = "Garbage collection slows the step", f"{text}{format_place(run.collector)}."
        yield Finding("collection", "tuned", title, text, gain, advice, run.collector)
    if sampler := run.measurement.sampler:
        text = f"{sampler.name} takes {format_seconds(loop.sampler)} for each batch, in the training process"
        advice = "Draw a whole epoch's indices at once, with one NumPy or torch call."
        gain = gain_from(run, dataclasses.replace(now, sampler=0.0))
        title, text = "The sampler is slow", f"{text}{format_place(sampler.place)}."
        yield Finding("sampler", "tuned", title, text, gain, advice, sampler.place)


def start_findings(run: RunAnalysis) -> Iterator[Finding]:
    """Yield a finding if each epoch is slow to start, with the cause."""
    measurement, loop, sample_costs = run.measurement, run.loop, run.evidence.sample_costs
    if measurement.start_share < _SLOW_START and run.bottleneck != "startup":
        return
    settings, first = run.settings, sample_costs and sample_costs.breakdown and sample_costs.breakdown.first
    seconds = max(measurement.epoch_start, measurement.sampler.first if measurement.sampler else 0)
    if not (
        first
        and sample_costs
        and first.seconds > max(seconds / 3, _SLOW_FIRST * (sample_costs.cpu + sample_costs.blocked))
    ):
        first = None
    saved, place = loop.start, ""
    if measurement.sampler and loop.sampler_start > loop.start / 2:
        cause, saved, place = (
            f"{measurement.sampler.name} to give its first indices",
            loop.sampler_start,
            measurement.sampler.place,
        )
        advice = "Compute what stays the same once, in its __init__, and shuffle with one NumPy or torch call."
    elif first and run.evidence.workload.stream and not run.evidence.workload.trainer:
        cause, place = "the stream's first sample, as when a shuffle buffer fills", first.place
        advice = "Let the buffer give samples while it fills, or make it smaller and shuffle the shards too."
    elif restarts_workers(settings):
        refusal = run.ranking.policy.refusal(with_knobs(settings, persistent_workers=True))
        cause, place = "its workers to start", first.place if first else ""
        is_offered = True in run.evidence.space.options["persistent_workers"]
        advice = "Search for longer, to confirm" if is_offered else "Make the workers' start cheaper, or allow"
        advice = refusal.reason if refusal else f"{advice} persistent_workers."
    else:
        cause, advice = "its first batch to load", ""
    share = saved / loop.whole
    text = f"Each epoch waits {format_seconds(seconds)} for {cause}{format_place(place)}: {share:.0%} of its time."
    gain = run.gain_at(run.rate * loop.whole / (loop.whole - saved))
    yield Finding("startup", "tuned", "A stall at every epoch's start", text, gain, advice, place)


def loading_findings(run: RunAnalysis) -> Iterator[Finding]:
    """Yield findings on the hotspots that the profiler saw in loading."""
    if not (breakdown := run.breakdown):
        return
    yield from _views(run, breakdown)
    hotspots, load = [each for each in scaled_hotspots(run) if each.stage != CACHE], run.load
    stages = hotspots_by_stage(hotspots)
    plain = [each for each in hotspots if each.stage == READING or (each.stage == COLLATE and not each.place)]
    is_of_rows = load.cpu / run.measurement.batch_samples < _TINY_SAMPLE and run.measurement.batch_samples >= _MANY_ROWS
    if is_of_rows and "indexing" not in dict(run.settings.boosts) and sum(each.cpu for each in plain) > load.cpu / 2:
        advice = "Index the tensors with a whole batch at once: return that from __getitems__, and skip collating."
        if run.evidence.workload.stream:
            advice = "Let the stream yield whole batches, and give the loader batch_size=None."
        title = "Rows are fetched one by one"
        yield _finding(run, "rows", title, "Fetching and stacking them", merge_hotspots(plain), advice)
        return
    # READING is the catch-all stage. So it is split by source line, but pandas is slow in all lines alike.
    lines = collections.defaultdict(list)
    for hotspot in stages.pop(READING, []):
        lines[hotspot.place if hotspot.place and hotspot.package != "pandas" else hotspot.package].append(hotspot)
    for group in (*stages.values(), *lines.values()):
        hotspot = merge_hotspots(group)
        if hotspot.cpu > _MIN_SHARE * (load.cpu + load.blocked) and (
            finding := _hotspot_finding(run, hotspot, breakdown)
        ):
            yield finding


def _hotspot_finding(run: RunAnalysis, hotspot: Hotspot, breakdown: LoadingProfile) -> Finding | None:
    """Make the finding for one hotspot, or return None if the user can do nothing about it."""
    if hotspot.stage == COLLATE:
        if not hotspot.place and hotspot.package in ("torch", ""):
            return None  # torch's own stacking, which costs what the batch's bytes do
        advice = ""
        if hotspot.call in ("tensor", "as_tensor"):
            advice = "A tensor is slow to build from a list of arrays: use torch.from_numpy(np.stack(arrays))."
        return _finding(run, "collate", "The collate function is slow", "Collating", hotspot, advice)
    if breakdown.in_threads > _IN_THREADS and hotspot.cpu > run.load.cpu / 2:
        more = f" {breakdown.in_threads:.0%} of it is in threads that worker_threads does not reach."
        advice = "Give it one thread where it is opened, as with thread_count=1 or num_threads=1."
        title = f"{hotspot.package or 'Loading'} starts a pool of threads in each worker"
        return _finding(run, "threads", title, hotspot.name or hotspot.stage.title(), hotspot, advice, more)
    more, advice = _supported_fix(run, hotspot)
    if hotspot.stage == DECODING:
        return _finding(run, "decoding", "Decoding is slow", "Decoding", hotspot, advice, more)
    if hotspot.stage == TRANSFORM:
        title = f"One step of loading is slow: {hotspot.name}"
        return _finding(run, "transform", title, hotspot.name, hotspot, advice, more)
    if not (hotspot.place or hotspot.package):
        return None
    title = "One line of the dataset is slow" if hotspot.place else "Reading a sample is slow"
    return _finding(run, "reading", title, "It", hotspot, advice, more)


def _supported_fix(run: RunAnalysis, hotspot: Hotspot) -> tuple[str, str]:
    """Return what else was measured about a hotspot, and the fix that follows from that. Both may be empty."""
    if hotspot.stage != TRANSFORM and hotspot.entry.lower().startswith(_OPENS):
        advice = "If it is the same for many samples, make it once in each worker, on first use, and keep it."
        return f" Most of that goes to opening or building something, in {hotspot.entry}().", advice
    if hotspot.package == "pandas" and hotspot.entry in ("__getitem__", "__getattr__"):
        return "", "Take the columns out once, with to_numpy() in __init__, and index those arrays."
    if cache_scope(run.settings):  # it does already what the other fixes would
        return "", ""
    costs = run.evidence.sample_costs
    reads_more = costs and costs.read_bytes > max(2**16, _OVERREAD * costs.sample_bytes)
    if costs and reads_more and hotspot.stage != TRANSFORM:
        more = f" Loading reads {format_bytes(costs.read_bytes)} for each sample of {format_bytes(costs.sample_bytes)}."
        if hotspot.package in _CHUNKED:
            return more, "Write the array again with one sample in each chunk."
        return more, "Read only the part that the sample needs, or store the data at that size."
    if hotspot.stage == DECODING and hotspot.package in _IMAGES:
        return "", "Store the images decoded, or compare decoders with search.choices."
    return "", ""


def _finding(
    run: RunAnalysis, kind: str, title: str, subject: str, hotspot: Hotspot, advice: str, more: str = ""
) -> Finding:
    """Make a finding whose gain is that of removing the hotspot's CPU time."""
    now, load = batch_times(run), run.load
    share = hotspot.cpu / (load.cpu + load.blocked + load.sending + run.pinning)
    text = f"{subject} takes {format_seconds(hotspot.cpu)} of a batch, {share:.0%} of its loading"
    gain = gain_from(run, dataclasses.replace(now, cpu=max(0.0, now.cpu - hotspot.cpu)))
    return Finding(
        kind,
        "tuned",
        title,
        f"{text}{format_place(hotspot.place, hotspot.package)}.{more}",
        gain,
        advice,
        hotspot.place,
    )


def _views(run: RunAnalysis, breakdown: LoadingProfile) -> Iterator[Finding]:
    """Yield a finding if samples are views, so that workers hand over far more memory than a batch shows."""
    now, shown = batch_times(run), run.measurement.batch_bytes
    hidden = breakdown.hidden_bytes * run.measurement.batch_samples
    if hidden < max(2**20, _OVERREAD * shown):
        return
    left = shown / (shown + hidden)
    smaller: BatchTimes = dataclasses.replace(now, sending=now.sending * left, handover=now.handover * left)
    text = f"A batch shows {format_bytes(shown)}, and a worker hands over all {format_bytes(shown + hidden)} behind it"
    advice = "Return a .clone() of each slice, or stack the slices in the collate function."
    title, text = "Samples are views of larger tensors", f"{text}{format_place(breakdown.source)}."
    yield Finding("views", "tuned", title, text, gain_from(run, smaller), advice, breakdown.source)
