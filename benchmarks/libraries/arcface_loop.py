"""A loop shaped like arcface_torch's: a subclass of DataLoader, which a thread reads ahead into a queue."""

import queue
import threading
from collections.abc import Iterator

from common import BATCH, EPOCHS, WORKERS, Photos, Training
from torch.utils.data import DataLoader


class ReadAhead(threading.Thread):
    def __init__(self, batches: Iterator) -> None:
        super().__init__(daemon=True)
        self.batches, self.ready = batches, queue.Queue(6)
        self.start()

    def run(self) -> None:
        for batch in self.batches:
            self.ready.put(batch)
        self.ready.put(None)


class ReadAheadLoader(DataLoader):
    def __iter__(self) -> Iterator:
        reader = ReadAhead(super().__iter__())
        while (batch := reader.ready.get()) is not None:
            yield batch


if __name__ == "__main__":
    loader, training = ReadAheadLoader(Photos(), BATCH, shuffle=True, num_workers=WORKERS), Training()
    for _ in range(EPOCHS):
        for images, labels in loader:
            training.step(images, labels)
        training.end_epoch()
