"""fastai's `vision_learner`, as in its first lesson."""

import torch
from common import BATCH, EPOCHS, FOLDER, WORKERS, EpochLog, small_cnn
from fastai.vision.all import Callback, ImageDataLoaders, RandomResizedCrop, set_seed, vision_learner

log = EpochLog()


def small_network(pretrained: bool) -> torch.nn.Module:
    """The architecture. One as large as a ResNet would be the limit on a CPU."""
    return small_cnn()


class Log(Callback):
    def after_batch(self) -> None:
        log.add(self.loss.item())

    def after_epoch(self) -> None:
        log.end_epoch()


if __name__ == "__main__":
    set_seed(0, reproducible=True)
    crop = RandomResizedCrop(48, min_scale=0.02, max_scale=0.1)
    loaders = ImageDataLoaders.from_folder(FOLDER, valid_pct=0.1, seed=0, item_tfms=crop, bs=BATCH, num_workers=WORKERS)
    learner = vision_learner(loaders, small_network, pretrained=False, cbs=Log())
    with learner.no_bar():
        learner.fit_one_cycle(EPOCHS)
