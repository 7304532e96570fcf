"""Notice that a script changes its dataset during a pass. Without workers the next sample showed that."""

import time
import weakref
from typing import Any

from autotune.errors import warn_once
from autotune.measure import state

_PAUSE = 200  # times what a look costs, until the next


class Watch:
    """Is shown each batch, and compares the dataset now and then."""

    def __init__(self, loader: Any) -> None:
        self._loader, self.has_seen_a_change = weakref.ref(loader), False
        self._state, self._due = dict[str, object](), 0.0

    def begin(self, fingerprint: dict[str, object] | None) -> None:
        """Workers have just taken their copies. `fingerprint` is the loader's, if it is at hand."""
        self._state = fingerprint or state.fingerprint(self._loader())

    def __call__(self, batch: Any) -> None:
        if self.has_seen_a_change or (began := time.perf_counter()) < self._due or (loader := self._loader()) is None:
            return
        if paths := state.read_by(loader, state.differences(self._state, state.fingerprint(loader))):
            self.has_seen_a_change = True
            warn_once(
                f"{paths[0]} changed during an epoch, and the workers will not see that. From the next epoch on the "
                "loader has none, as it had untuned. To have none from the start, put 'num_workers: 0' under 'search:'."
            )
        self._due = began + _PAUSE * (time.perf_counter() - began)
