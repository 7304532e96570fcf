"""Check that `set_epoch` reaches persistent workers."""

import dataclasses
from typing import Any

from autotune.measure import state
from autotune.measure.check.digests import Digest
from autotune.measure.check.reading import ReadJob
from autotune.measure.check.reference import Reference
from autotune.measure.workspace import Workspace
from autotune.records import DataCheck

_SAMPLES = 4


@dataclasses.dataclass(frozen=True)
class _StateAndSamples:
    read: ReadJob

    def __call__(self, dataset: Any, workspace: Workspace) -> tuple[object, list[Digest]]:
        return state.snapshot(state.epoch_owners(dataset)), self.read(dataset, workspace).samples


def check_epochs(reference: Reference) -> DataCheck:
    """Call `set_epoch` while a worker already has its copy of the dataset, as a persistent one does."""
    if not (owners := state.epoch_owners(reference.loader.dataset)):
        return DataCheck()
    keys = reference.passes.keys
    job = _StateAndSamples(reference.job(keys and keys[:_SAMPLES], 0, most=_SAMPLES, least=_SAMPLES, same_seed=True))
    epochs = [epoch if isinstance(epoch := getattr(owner, "epoch", 0), int) else 0 for owner in owners]
    _, before = reference.in_workers(1, job)[0]
    try:
        with reference.waiting_worker(job) as persistent:
            for owner, epoch in zip(owners, epochs, strict=True):
                owner.set_epoch(epoch + 1)
            kept_state, kept = persistent()
        fresh_state, fresh = reference.in_workers(1, job)[0]
    finally:
        for owner, epoch in zip(owners, epochs, strict=True):
            owner.set_epoch(epoch)
    reaches = kept == fresh if before != fresh and kept in (before, fresh) else kept_state == fresh_state
    if reaches:
        return DataCheck()
    return DataCheck(
        f"{type(owners[0]).__name__}.set_epoch() does not reach persistent workers, so every epoch would "
        "be the first. Keep the epoch in shared memory, as in torch.tensor(0).share_memory_()."
    )
