"""A Lightning Trainer."""

import lightning
import torch
from common import BATCH, EPOCHS, WORKERS, EpochLog, Photos, small_cnn
from torch.utils.data import DataLoader

log = EpochLog()


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = small_cnn()

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        log.add((loss := torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])).item())
        return loss

    def on_train_epoch_end(self) -> None:
        log.end_epoch()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    lightning.seed_everything(0, workers=True)
    trainer = lightning.Trainer(max_epochs=EPOCHS, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(Classifier(), DataLoader(Photos(), BATCH, shuffle=True, num_workers=WORKERS))
