"""An engine whose workers fail."""

import multiprocessing.queues
import signal

import pytest
from torch.utils.data import DataLoader

from autotune.loading.engines import Engine
from tests.conftest import linux_only, own_children


@linux_only
@pytest.mark.timeout(60)
@pytest.mark.parametrize("has_started", [False, True])
def test_workers_end_although_the_signal_of_a_dead_one_has_left_their_queue_locked(monkeypatch, has_started):
    def interrupted_put(queue, item):
        """What torch's handler does if it runs between the taking of the lock and the block that releases it."""
        monkeypatch.undo()
        queue._notempty.acquire()
        handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        (worker := multiprocessing.active_children()[0]).kill()
        worker.join()
        signal.signal(signal.SIGCHLD, handler)
        raise RuntimeError(f"DataLoader worker (pid {worker.pid}) is killed by signal: Killed")

    engine, indices = Engine(DataLoader(range(64), num_workers=2)), ([index] for index in range(64))
    if has_started:
        engine.start(indices)
    with pytest.raises(RuntimeError, match="killed by signal") as caught:
        monkeypatch.setattr(multiprocessing.queues.Queue, "put", interrupted_put)
        next(engine) if has_started else engine.start(indices)
    assert caught.traceback and not own_children()  # although the traceback keeps torch's iterator alive
    engine.stop()
