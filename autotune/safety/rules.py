"""Hold loading in added workers to rules, so that the script's own loading can take over where it would break one."""

import contextlib
import ctypes
import dataclasses
import functools
import multiprocessing
import zlib
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from autotune.loading.attribute_watch import AttributeWatch
from autotune.loading.fingerprints import is_shared_memory
from autotune.loading.generators import global_generators, held_generators, state_digest
from autotune.loading.isolation import drop_signal_handlers
from autotune.loading.torch_internals import Fetcher, adapt_in_worker, exit_with_parent
from autotune.safety.comparison import BatchSummary
from autotune.safety.effects import BrokenRule, EffectWatch
from autotune.safety.observer import worker_parts
from autotune.safety.sharing import is_data, is_read_by_loading

CHANGES = "Loading changes"  # begins the message of a rule on attributes
_SLOTS = 4096  # for the hashes of a few dozen attributes


@dataclasses.dataclass(frozen=True)
class WorkerRules:
    """What loading may not do in a worker that autotune has added."""

    allows_effects: bool = False  # the user has vouched for them
    script_reads: frozenset[str] = frozenset()  # the attributes that it may not change, as the script would not see it
    keeps_nothing: bool = False  # it may change no attribute or generator, as the next epoch would find another state


class RuleKeeper:
    """Raises `BrokenRule` in the place of a batch whose loading has broken a rule."""

    def __init__(self, rules: WorkerRules, parts: dict[str, Any]) -> None:
        self._rules, self._attributes = rules, None
        if rules.keeps_nothing:
            self._attributes = AttributeWatch(parts, is_read_by_loading(parts))
        elif rules.script_reads:
            self._attributes = AttributeWatch(
                parts, lambda holder, name, value: name in rules.script_reads and not is_shared_memory(value)
            )
        self._generators = [*global_generators(), *held_generators(*parts.values())] if rules.keeps_nothing else []
        self._states = list(map(state_digest, self._generators))

    def check(self) -> None:
        """Raise if loading has changed what it may not since the last call."""
        changes = self._attributes.changes() if self._attributes else {}
        if paths := [path for path, value in changes.items() if is_data(value)]:
            why = "which its next epoch reads" if self._rules.keeps_nothing else "which the script reads"
            raise BrokenRule(f"{CHANGES} {paths[0]}, {why}")
        if self._states != list(map(state_digest, self._generators)):
            raise BrokenRule("Its stream draws random numbers")


class StateCheck:
    """Loads a batch again the first time that loading changes an attribute, and requires an equal one.

    A script without workers, or with persistent ones, carries such changes into later epochs, where other workers
    would not have them. The checks before training see only the attributes that their few batches change.
    """

    def __init__(self) -> None:
        self._is_harmless = multiprocessing.RawArray(ctypes.c_bool, _SLOTS)  # shared by all of a loader's workers

    def fetch(self, attributes: AttributeWatch, fetch: Callable[[Any], Any], seeded: Any) -> Any:
        """Fetch a seeded batch, or raise `BrokenRule` if it depends on what loading has changed."""
        batch = fetch(seeded)
        changed = (path for path, value in attributes.changes().items() if is_data(value))
        slots = {path: zlib.crc32(path.encode()) % _SLOTS for path in changed}
        if not (new := [path for path, slot in slots.items() if not self._is_harmless[slot]]):
            return batch
        if BatchSummary(batch).differences(BatchSummary(again := fetch(seeded))):
            raise BrokenRule(f"{CHANGES} {new[0]}, which its next epoch reads")
        for path in new:
            self._is_harmless[slots[path]] = True
        return again


@dataclasses.dataclass(frozen=True)
class GuardedInit:
    """A `worker_init_fn` for added workers, which holds their loading to the rules."""

    init: Callable[[int], None]
    collate_fn: Any
    rules: WorkerRules
    state_check: StateCheck | None = None

    def __call__(self, worker_id: int) -> None:
        exit_with_parent()  # torch misses a parent that was killed while this worker started
        drop_signal_handlers()  # a worker that is not forked has got them by importing the script
        parts = worker_parts(self.collate_fn)
        is_stream = isinstance(parts["dataset"], IterableDataset)
        effects = EffectWatch(blocks=not self.rules.allows_effects, connections=is_stream, notes_files=False)
        with effects:
            self.init(worker_id)
        keeper = RuleKeeper(self.rules, parts)
        state = self.state_check and AttributeWatch(parts, is_read_by_loading(parts))
        # From here on, as torch calls a stream's `__iter__` before it shows the fetcher.
        (starting := contextlib.ExitStack()).enter_context(effects)

        def fetch_by_the_rules(fetch: Callable[[Any], Any], indices: Any) -> Any:
            try:
                with effects:
                    return fetch(indices)
            finally:
                if effects.found and not self.rules.allows_effects:  # the dataset may have caught the error
                    raise BrokenRule(f"Loading {effects.found}")
                keeper.check()

        def adapt(fetcher: Fetcher) -> None:
            starting.close()
            if self.state_check and state:
                fetcher.fetch = functools.partial(self.state_check.fetch, state, fetcher.fetch)
            fetcher.fetch = functools.partial(fetch_by_the_rules, fetcher.fetch)

        adapt_in_worker(adapt)
