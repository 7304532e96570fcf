"""Keep a worker from outliving a training process that was killed."""

import multiprocessing
import os
import threading


def end_with_parent() -> None:
    """torch looks for its parent only between batches, and then waits for ever to write into a full pipe."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
