"""torchdata's StatefulDataLoader. A third argument picks `torchdata.nodes`, which needs `autotune.watch()`."""

import sys

from common import BATCH, EPOCHS, FILES, WORKERS, Photos, Training, sample
from torch.utils.data import default_collate
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import autotune

if __name__ == "__main__":
    loader = StatefulDataLoader(Photos(), BATCH, shuffle=True, num_workers=WORKERS)
    if sys.argv[3:]:
        samples = nodes.Mapper(nodes.IterableWrapper(FILES), sample)
        loader = autotune.watch(nodes.Loader(nodes.Mapper(nodes.Batcher(samples, BATCH), default_collate)))
    training = Training()
    for _ in range(EPOCHS):
        for images, labels in loader:
            training.step(images, labels)
        training.end_epoch()
