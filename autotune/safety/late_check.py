"""Check a tuned loader before its first batch, where its workers cannot be replaced as it runs.

That is a stream, a stateful loader, one with threads for workers, or one that cannot start on its own settings.
"""

import tempfile
from typing import Any, NamedTuple

import torch

from autotune.config.settings import Settings, TuningInfo, WorkerInit, has_other_workers, restarts_workers, with_knobs
from autotune.loading.boosts import usable_boosts
from autotune.loading.building import settings_of
from autotune.loading.fingerprints import file_stamps, loader_description
from autotune.loading.torch_internals import index_sampler
from autotune.measure.evidence import Evidence, Space
from autotune.measure.failures import failure_from
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import Constraint, Record, Request, Resources, Workload
from autotune.profiles import machine
from autotune.safety.checks.checker import DataChecker
from autotune.safety.checks.samplers import is_torch_sampler, sampler_generators
from autotune.safety.policy import OTHER_WORKERS, PERSISTENCE, SafetyPolicy

HANG_SECONDS = 30.0  # of silence, after which a check outside a search gives its workers up
_STREAM_SECONDS = 6.0  # a stream is read whole only if that takes less
_SEARCHED_STREAM_SECONDS = 0.5  # for each read of one whose epoch the search has checked
_MEMOIZES = "Its dataset keeps what it has read, and other workers would not have that."


class CheckedSettings(NamedTuple):
    """The settings that a tuned loader may have."""

    settings: Settings
    repeats: bool = False  # its workers repeat random numbers unless they are reseeded
    remark: str = ""  # why the settings are not the tuned ones
    files: tuple[tuple[str, object], ...] = ()  # that loading reads as it sets itself up, with their stamps
    is_checked: bool = False  # in workers that were isolated from this process, so that its own may be too


def is_all_torch(loader: Any) -> bool:
    """Whether no code but torch's own takes part in loading, so that there is nothing to check."""
    has_own_draws = is_torch_sampler(index_sampler(loader)) and not sampler_generators(loader)
    return has_own_draws and "indexing" in usable_boosts(loader) and not WorkerInit.of(loader).user_fn


_checked: dict[tuple[Any, ...], CheckedSettings] = {}  # scripts build their loaders anew for each epoch


def check_tuned_loader(loader: Any, baseline: Settings, tuning: TuningInfo) -> CheckedSettings:
    """Check a loader with tuned settings. The search's check does not count, as it may have been of other data."""
    tuned = settings_of(loader)
    if not has_other_workers(baseline, tuned) or tuning.is_vouched_for or is_all_torch(loader):
        return CheckedSettings(tuned, tuning.reseed)
    key = type(loader.dataset), loader_description(loader), tuned, baseline, tuning
    if key not in _checked:
        try:
            _checked[key] = _check_now(loader, baseline, tuning)
        except Exception as error:  # the untuned loader may well work
            remark = f"it could not be checked ({failure_from(error, 'load').message})."
            _checked[key] = CheckedSettings(baseline, remark=remark)
    return _checked[key]


def _check_now(loader: Any, baseline: Settings, tuning: TuningInfo) -> CheckedSettings:
    """Check a tuned loader's data, and return the settings to train with: its own, or safer ones and why."""

    def indices(count: int) -> list[int]:  # not from the sampler, which would use up random numbers
        return list(range(0, len(loader.dataset), max(1, len(loader.dataset) // count)))

    tuned, was_searched = settings_of(loader), tuning.checked is not False and tuning.is_about(loader.dataset)
    trusts_stream = tuning.trusts_stream or was_searched  # as to its epoch's length, which takes long to check
    request = Request("check", tuned if tuned.num_workers else baseline)
    with tempfile.TemporaryDirectory() as folder:
        seconds = _SEARCHED_STREAM_SECONDS if was_searched and tuning.checked else _STREAM_SECONDS
        checker = DataChecker(lambda: loader, Heartbeat(folder, HANG_SECONDS), indices, baseline, seconds)
        checker.reader.is_guarded = True
        checker.reader.stream_seconds = min(checker.reader.stream_seconds, seconds)
        if effects := checker.effects():
            is_vouched_for = tuning.is_repair or tuning.trusts_stream or "num_workers" in tuning.listed
            return (
                CheckedSettings(tuned, tuning.reseed)
                if is_vouched_for
                else CheckedSettings(baseline, remark=effects.reason)
            )
        check = checker.check(request.settings)
        if check.problem:
            most = check.fails_from - 1 if check.fails_from else baseline.num_workers
            safer = with_knobs(baseline, num_workers=min(most, baseline.num_workers))
            return CheckedSettings(safer, remark=check.problem)
        trains = WorkerInit.of(loader).train and torch.is_grad_enabled()
        constraints = [] if tuning.is_repair else list(checker.gather(trains=trains).constraints)
        if not was_searched and checker.inspect().memoized is not None:  # only a search can tell whether that pays
            constraints.append(Constraint(PERSISTENCE if restarts_workers(baseline) else OTHER_WORKERS, _MEMOIZES))
    if checker.is_stream and machine.world_size() > 1 and not trusts_stream:
        reason = "the search did not check its stream, and all ranks must have one worker count."
        constraints.append(Constraint(OTHER_WORKERS, reason))
    record = Record(request, check=check, constraints=tuple(constraints))
    workload, space = Workload(machine.detect(1), Resources(1), baseline, ()), Space({}, (), listed=tuning.listed)
    policy = SafetyPolicy(Evidence(workload, space, (record,), trusts_stream=trusts_stream))
    tuned = with_knobs(tuned, num_workers=min(tuned.num_workers, check.shards or tuned.num_workers))
    if refusal := policy.refusal(tuned):
        return CheckedSettings(baseline, remark=refusal.reason)
    return CheckedSettings(tuned, check.reseed, files=tuple(file_stamps(checker.files).items()), is_checked=True)
