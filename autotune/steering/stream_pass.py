"""A pass over a stream, whose settings can change only before it."""

from typing import Any

from autotune.steering.faults import OwnFault
from autotune.steering.feed import LiveFeed, of_loading
from autotune.steering.passes import Pass


class StreamPass(Pass):
    """It keeps its settings to its end. After a failure it is read again, from the same seed, up to where it was."""

    def __init__(self, feed: LiveFeed, loader: Any) -> None:
        super().__init__(feed, loader)
        self._count, self._state = 0, self._fingerprint()
        self._would_differ(self._state)
        self._start()

    def _start(self) -> None:
        self._wanted = self._feed.wanted
        try:
            self._crews.append(crew := self._crew(self._wanted, self._state))
            crew.engine.begin(self._seed, None)
        except Exception as error:
            self._start_again(error)
            return
        self._lead_with(crew)
        for _ in range(self._count):
            next(crew.engine)

    def _start_again(self, error: Exception) -> None:
        settings = self._wanted or self._feed.own
        # The script's own workers are not started twice: a stream may have given its samples away.
        is_own = of_loading(settings) == of_loading(self._feed.fallback) and not isinstance(error, OwnFault)
        if is_own or not self._is_put_right(error, settings):
            raise error
        self._dismiss(at_once=True)
        self._start()

    def _fetch(self) -> Any:
        while True:
            try:
                batch = next(self._crews[0].engine)
            except StopIteration:
                self.close()
                raise
            except Exception as error:
                self._start_again(error)
            else:
                self._count += 1
                if self._crews[0].settings.num_workers and not self._feed.own.num_workers:
                    self._feed.keeping(batch)
                return batch
