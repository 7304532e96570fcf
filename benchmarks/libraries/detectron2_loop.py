"""A loop shaped like detectron2's: an endless stream of single samples, which are grouped outside the DataLoader."""

import itertools
import operator
from collections.abc import Iterator

import torch
from common import BATCH, EPOCHS, FILES, WORKERS, Training, sample
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info


class Endless(IterableDataset):
    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        generator, worker = torch.Generator().manual_seed(0), get_worker_info()
        shuffles = (torch.randperm(len(FILES), generator=generator).tolist() for _ in itertools.count())
        indices = itertools.chain.from_iterable(shuffles)
        for index in itertools.islice(indices, worker.id, None, worker.num_workers) if worker else indices:
            yield sample(FILES[index])


if __name__ == "__main__":
    samples = iter(DataLoader(Endless(), num_workers=WORKERS, collate_fn=operator.itemgetter(0)))
    training = Training()
    for _ in range(EPOCHS):
        for _ in range(len(FILES) // BATCH):
            training.step(*default_collate(list(itertools.islice(samples, BATCH))))
        training.end_epoch()
