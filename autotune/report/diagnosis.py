"""Say why training is slow, after a search or a live run. Every finding rests on a measurement.

To add a finding, yield it from one of the functions that `diagnose` calls: in `code_findings.py` if the user's code is
the cause, or in `bottlenecks.py` if the machine or the settings are.
"""

import dataclasses
from collections.abc import Iterator

from autotune.report.analysis import RunAnalysis, overall_gain
from autotune.report.bottlenecks import bottleneck_findings
from autotune.report.code_findings import WORTH_ADVICE, loading_findings, loop_findings, start_findings
from autotune.report.doubts import fewer_cpus
from autotune.report.findings import Finding, format_duration
from autotune.report.script_findings import memory_findings, skipping_finding
from autotune.search.epoch import WholeEpoch

_EXPLAINS = 1.2  # a cause whose fix gains this much is said before the cores that it fills
_LONG_VALIDATION = 1 / 3  # of an epoch


def diagnose(run: RunAnalysis, epoch: WholeEpoch | None, *, has_step: bool) -> list[Finding]:
    """Return what could still be gained, ranked by the gain for the whole run.

    The ceiling is optional: without a measured one, as in a live run, the gains are upper limits.
    """
    own = [*loop_findings(run), *(loading_findings(run) if run.bottleneck != "step" else ())]
    own = [each for each in own if (each.gain or 0) >= WORTH_ADVICE]
    general = list(
        bottleneck_findings(run, has_step=has_step, is_explained=any((each.gain or 0) >= _EXPLAINS for each in own))
    )
    if any(each.kind == "views" for each in own):
        general = [each for each in general if each.kind != "transfer"]
    if run.bottleneck == "cpu" and run.waits:
        general += fewer_cpus(run)
    findings = [*own, *start_findings(run), *general]
    if epoch:
        share = epoch.parts[0].after.total / epoch.seconds("after")
        findings = [dataclasses.replace(each, gain=each.gain and overall_gain(each.gain, share)) for each in findings]
        findings += _validation(epoch)
    findings.sort(key=lambda each: (each.next_step is None, -(each.gain or 0)))
    if group := run.evidence.workload.loader_group:  # these come first, although they do not show in the rate
        batches = (run.evidence.epoch_samples or 0) / run.measurement.batch_samples
        return [*memory_findings(group.use, batches), *filter(None, [skipping_finding(group.use)]), *findings]
    return findings


def _validation(epoch: WholeEpoch) -> Iterator[Finding]:
    """Yield a finding if validation takes much of the epoch."""
    whole, seconds = epoch.seconds("after"), sum(part.after.total for part in epoch.parts if not part.trains)
    if seconds > _LONG_VALIDATION * whole:
        text = f"It takes {format_duration(seconds)} of an epoch's {format_duration(whole)}."
        advice = "Validate every few epochs, or on a part of the data."
        yield Finding("validation", "tuned", "Validation is much of the run", text, whole / (whole - seconds), advice)
