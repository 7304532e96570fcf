"""Findings about the user's own code, each with the place, its usual fix and what that would gain."""

import collections
import dataclasses
from collections.abc import Iterator

from autotune.config.settings import with_knobs
from autotune.measure.records import COLLATE, DECODING, READING, TRANSFORM, Hotspot, LoadingProfile
from autotune.report.analysis import RunAnalysis
from autotune.report.findings import Finding, format_bytes, format_place, format_seconds
from autotune.report.gains import Batch, batch_of, gain_from
from autotune.report.time_breakdown import by_stage, main_spot, spots_of

WORTH_ADVICE = 1.1
_LEAST_SHARE = 0.15  # of loading
_STARTING = 0.1  # of the epoch
_TINY_SAMPLE, _MANY_ROWS = 3e-5, 128  # seconds and samples, where the cost is Python's for each row
_IN_THREADS = 0.3  # of loading's CPU time
_OVERREAD = 4  # bytes that are read for each that is used, and likewise for those that are handed over
_SLOW_FIRST = 10  # times a later sample
_CHUNKS = "Write the array again with one sample in each chunk, or without compression."
_FIXES = {
    "pandas": "Take the columns out once, with to_numpy() in __init__, and index those arrays.",
    "h5py": _CHUNKS,
    "netCDF4": _CHUNKS,
    "zarr": _CHUNKS,
}
_AHEAD = "Do it once, in __init__ or ahead of training, and keep the result."


def in_the_loop(run: RunAnalysis) -> Iterator[Finding]:
    """What the training process itself spends, which no number of workers can take over."""
    loop, now = run.loop, batch_of(run)
    if loop.collecting:
        step = {name: max(0.0, getattr(now, name) - loop.collecting) for name in ("step", "step_cpu")}
        text = f"It takes {format_seconds(loop.collecting)} of each step's {format_seconds(run.found.step_seconds)}"
        advice = "Call gc.collect() once an epoch at most, and gc.freeze() once the data and the model are built."
        gain = gain_from(run, dataclasses.replace(now, **step))
        title, text = "Garbage collection slows the step", f"{text}{format_place(run.collector)}."
        yield Finding("collection", "tuned", title, text, gain, advice, run.collector)
    if sampler := run.found.sampler:
        text = f"{sampler.name} takes {format_seconds(loop.sampler)} for each batch, in the training process"
        advice = "Draw a whole epoch's indices at once, with one NumPy or torch call."
        gain = gain_from(run, dataclasses.replace(now, sampler=0.0))
        title, text = "The sampler is slow", f"{text}{format_place(sampler.place)}."
        yield Finding("sampler", "tuned", title, text, gain, advice, sampler.place)


def at_the_start(run: RunAnalysis) -> Iterator[Finding]:
    found, loop, reading = run.found, run.loop, run.evidence.reading
    if found.start_share < _STARTING and run.bottleneck != "startup":
        return
    settings, first = run.settings, reading and reading.breakdown and reading.breakdown.first
    seconds = max(found.epoch_start, found.sampler.first if found.sampler else 0)
    if not (first and reading and first.seconds > max(seconds / 3, _SLOW_FIRST * (reading.cpu + reading.blocked))):
        first = None
    restarts, saved, place = settings.num_workers and not settings.persistent_workers, loop.start, ""
    if found.sampler and loop.sampler_start > loop.start / 2:
        cause, saved, place = f"{found.sampler.name} to give its first indices", loop.sampler_start, found.sampler.place
        advice = "Compute what stays the same once, in its __init__, and shuffle with one NumPy or torch call."
    elif first and run.evidence.workload.stream:
        cause, place = "the stream's first sample, as when a shuffle buffer fills", first.place
        advice = "Let the buffer give samples while it fills, or make it smaller and shuffle the shards too."
    elif restarts:
        refusal = run.ranking.constraints.refusal(with_knobs(settings, persistent_workers=True))
        cause, place = "its workers to start", first.place if first else ""
        is_offered = True in run.evidence.space.options["persistent_workers"]
        advice = "Search for longer, to confirm" if is_offered else "Make the workers' start cheaper, or allow"
        advice = refusal.reason if refusal else f"{advice} persistent_workers."
    else:
        cause, advice = "its first batch to load", "Make epochs longer, for example by repeating the sampler."
    text = f"Each epoch waits {format_seconds(seconds)} for {cause}{format_place(place)}: {saved / loop.whole:.0%} of its time."
    gain = run.gain_at(run.rate * loop.whole / (loop.whole - saved))
    yield Finding("startup", "tuned", "A stall at every epoch's start", text, gain, advice, place)


def in_loading(run: RunAnalysis) -> Iterator[Finding]:
    reading = run.evidence.reading
    if not (reading and reading.breakdown):
        return
    yield from _views(run, reading.breakdown)
    spots, load = spots_of(run), run.load
    stages = by_stage(spots)
    plain = [each for each in spots if each.stage == READING or (each.stage == COLLATE and not each.place)]
    is_of_rows = load.cpu / run.found.batch_samples < _TINY_SAMPLE and run.found.batch_samples >= _MANY_ROWS
    if is_of_rows and "indexing" not in dict(run.settings.boosts) and sum(each.cpu for each in plain) > load.cpu / 2:
        advice = "Index the tensors with a whole batch at once: return that from __getitems__, and skip collating."
        title = "Rows are fetched one by one"
        yield _finding(run, "rows", title, "Fetching and stacking them", main_spot(plain), advice)
        return
    # Reading is all else that the dataset does, so each of its lines stands alone, unless one fix mends them all.
    lines = collections.defaultdict(list)
    for spot in stages.pop(READING, []):
        lines[_FIXES.get(spot.package) or spot.place or spot.package].append(spot)
    for group in (*stages.values(), *lines.values()):
        spot = main_spot(group)
        if spot.cpu > _LEAST_SHARE * (load.cpu + load.blocked) and (finding := _of_spot(run, spot, reading.breakdown)):
            yield finding


def _of_spot(run: RunAnalysis, spot: Hotspot, breakdown: LoadingProfile) -> Finding | None:
    if spot.stage == COLLATE:
        if not spot.place and spot.package in ("torch", ""):
            return None  # torch's own stacking, which costs what the batch's bytes do
        advice = "Make each field of the batch with one call, not in a Python loop."
        if spot.call in ("tensor", "as_tensor"):
            advice = "A tensor is slow to build from a list of arrays: use torch.from_numpy(np.stack(arrays))."
        return _finding(run, "collate", "The collate function is slow", "Collating", spot, advice)
    if breakdown.in_threads > _IN_THREADS and spot.cpu > run.load.cpu / 2:
        more = f" {breakdown.in_threads:.0%} of it is in threads that worker_threads does not reach."
        advice = "Give it one thread where it is opened, as with thread_count=1 or num_threads=1."
        title = f"{spot.package or 'Loading'} starts a pool of threads in each worker"
        return _finding(run, "threads", title, spot.name or spot.stage.title(), spot, advice, more)
    if spot.stage == DECODING:
        advice = "Store the files at the size that training uses, or decoded; or compare decoders with search.choices."
        return _finding(run, "decoding", "Decoding is slow", "Decoding", spot, advice)
    if spot.stage == TRANSFORM:
        advice = _FIXES.get(spot.package, "Run it after cropping, on the batch on the device, or ahead of training.")
        return _finding(run, "transform", f"One step of loading is slow: {spot.name}", spot.name, spot, advice)
    if not (spot.place or spot.package):
        return None
    reading, more, advice = run.evidence.reading, "", _AHEAD
    if reading and reading.read_bytes > max(2**16, _OVERREAD * reading.sample_bytes):
        more = f" It reads {format_bytes(reading.read_bytes)} for each sample of {format_bytes(reading.sample_bytes)}."
        advice = "Store the data so that one sample can be read alone, as with an index or smaller files."
    if spot.package in _FIXES:
        title = f"Reading from {spot.package} is slow"
        return _finding(run, "reading", title, "It", spot, _FIXES[spot.package], more)
    title = "One line of the dataset is slow" if spot.place else "Reading a sample is slow"
    return _finding(run, "reading", title, "It", spot, advice, more)


def _finding(
    run: RunAnalysis, kind: str, title: str, subject: str, spot: Hotspot, advice: str, more: str = ""
) -> Finding:
    now, load = batch_of(run), run.load
    share = spot.cpu / (load.cpu + load.blocked + load.sending + run.pinning)
    text = f"{subject} takes {format_seconds(spot.cpu)} of a batch, {share:.0%} of its loading"
    gain = gain_from(run, dataclasses.replace(now, cpu=max(0.0, now.cpu - spot.cpu)))
    return Finding(
        kind, "tuned", title, f"{text}{format_place(spot.place, spot.package)}.{more}", gain, advice, spot.place
    )


def _views(run: RunAnalysis, breakdown: LoadingProfile) -> Iterator[Finding]:
    now, shown = batch_of(run), run.found.batch_bytes
    hidden = breakdown.hidden_bytes * run.found.batch_samples
    if hidden < max(2**20, _OVERREAD * shown):
        return
    left = shown / (shown + hidden)
    smaller: Batch = dataclasses.replace(now, sending=now.sending * left, handover=now.handover * left)
    text = f"A batch shows {format_bytes(shown)}, and a worker hands over all {format_bytes(shown + hidden)} behind it"
    advice = "Return a .clone() of each slice, or stack the slices in the collate function."
    title, text = "Samples are views of larger tensors", f"{text}{format_place(breakdown.source)}."
    yield Finding("views", "tuned", title, text, gain_from(run, smaller), advice, breakdown.source)
