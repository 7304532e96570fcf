"""What a result says of the cache: what it holds, the first epoch's rate, and what `cache: all` would gain."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from autotune.config.knobs import CACHE_ALL, CACHE_FILES
from autotune.config.settings import cache_scope
from autotune.config.train_config import Config
from autotune.measure.records import CacheCosts, CacheUse
from autotune.profiles.builder import rounded
from autotune.profiles.limits import MB
from autotune.profiles.storage import Measured
from autotune.report.analysis import RunAnalysis, batch_times, gain_from
from autotune.report.code_findings import WORTH_ADVICE
from autotune.report.findings import Finding, format_bytes

VOUCH_FOR_CODE = (
    "With it you vouch that this code depends only on its arguments, the dataset's attributes and unchanged files. "
    "Steps that draw random numbers are never cached."
)
_NEARLY_ALL = 0.98


def cache_fields(use: CacheUse | None, first_epoch_rate: float | None) -> dict[str, Any]:
    """Return the fields of a profile's `Measured` for later epochs that come from memory."""
    fields: dict[str, Any] = {"first_epoch_samples_per_sec": rounded(first_epoch_rate)}
    if use:
        fields |= {"cached": use.places, "cache_mb": rounded(use.size / MB, 2), "cache_share": round(use.share, 2)}
    return fields


def _holding(places: tuple[str, ...], size: float, share: float) -> str:
    part = " for all of them" if share > _NEARLY_ALL else f", from which {share:.0%} of the reads are answered"
    return f"the results of {', '.join(places)}: about {format_bytes(size)}{part}"


def describe_cache(measured: Measured) -> str | None:
    """Say what the cache holds and how fast the first epoch is, or return None if all epochs are alike."""
    sentences = []
    if measured.cached:
        held = _holding(measured.cached, (measured.cache_mb or 0) * MB, measured.cache_share or 0)
        sentences.append(f"The cache keeps {held}.")
    if first := measured.first_epoch_samples_per_sec:
        later = f", and later ones at {measured.samples_per_sec:,.0f}" if measured.samples_per_sec else ""
        sentences.append(f"The first epoch runs at about {first:,.0f} samples/s{later}.")
    return " ".join(sentences) or None


def wider_cache_findings(run: RunAnalysis, costs: Mapping[str, CacheCosts], config: Config) -> Iterator[Finding]:
    """Yield a finding if `cache: all` would gain, and the user has not allowed it."""
    if config.cache == CACHE_ALL or not (wider := costs.get(CACHE_ALL)):
        return
    if set(wider.use.places) <= set(costs[CACHE_FILES].use.places):  # nothing that the user must vouch for
        return
    saved_now = costs[CACHE_FILES].saved_share if cache_scope(run.settings) else 0.0
    left, now = min(1.0, (1 - wider.saved_share) / max(1e-9, 1 - saved_now)), batch_times(run)
    collate = run.load.collate or 0.0
    fixed = dataclasses.replace(now, cpu=collate + (now.cpu - collate) * left, blocked=now.blocked * left)
    if (gain := gain_from(run, fixed)) >= WORTH_ADVICE:
        evidence = f"The cache could keep {_holding(wider.use.places, wider.use.size, wider.use.share)}."
        advice = f"Search with --cache all, or put 'cache: all' under 'search:'. {VOUCH_FOR_CODE}"
        yield Finding("cache", "option", "Each epoch repeats work of your own code", evidence, gain, advice)
