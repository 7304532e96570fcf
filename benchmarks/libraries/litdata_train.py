"""LitData's StreamingDataLoader, on chunks that hold the JPEGs."""

import io

import litdata
import torch
from common import BATCH, EPOCHS, FILES, FOLDER, WORKERS, Training, augmented
from litdata.streaming import Cache
from PIL import Image


class Photos(litdata.StreamingDataset):
    def __getitem__(self, index: object) -> tuple[torch.Tensor, int]:
        row = super().__getitem__(index)
        return augmented(Image.open(io.BytesIO(row["jpeg"]))), row["label"]


if __name__ == "__main__":
    if not (chunks := FOLDER.with_name(f"{FOLDER.name}-chunks")).exists():
        chunks.mkdir()
        writer = Cache(str(chunks), chunk_size=32)
        for number, path in enumerate(FILES):
            writer[number] = {"jpeg": path.read_bytes(), "label": int(path.parent.name)}
        writer.done()
        writer.merge()
    loader = litdata.StreamingDataLoader(Photos(str(chunks), shuffle=True), batch_size=BATCH, num_workers=WORKERS)
    training = Training()
    for _ in range(EPOCHS):
        for images, labels in loader:
            training.step(images, labels)
        training.end_epoch()
