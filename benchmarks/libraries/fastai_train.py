"""fastai's `vision_learner`, as in its first lesson, on a small image size."""

from common import BATCH, EPOCHS, FOLDER, WORKERS, EpochLog
from fastai.vision.all import Callback, ImageDataLoaders, RandomResizedCrop, set_seed, squeezenet1_1, vision_learner

log = EpochLog()


class Log(Callback):
    def after_batch(self) -> None:
        log.add(self.loss.item())

    def after_epoch(self) -> None:
        log.end_epoch()


if __name__ == "__main__":
    set_seed(0, reproducible=True)
    crop = RandomResizedCrop(48, min_scale=0.02, max_scale=0.1)
    loaders = ImageDataLoaders.from_folder(
        FOLDER, valid_pct=0.1, seed=0, item_tfms=crop, bs=2 * BATCH, num_workers=WORKERS
    )
    learner = vision_learner(loaders, squeezenet1_1, pretrained=False, cbs=Log())
    with learner.no_bar():
        learner.fit_one_cycle(EPOCHS)
