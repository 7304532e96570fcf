"""MONAI's dataset, transforms and DataLoader, as in its MedNIST tutorial."""

from common import BATCH, EPOCHS, FILES, SIZE, WORKERS, Training
from monai import data, transforms, utils

if __name__ == "__main__":
    utils.set_determinism(0)
    steps = [
        transforms.LoadImaged("image", ensure_channel_first=True, dtype="uint8"),
        transforms.RandSpatialCropd("image", (SIZE, SIZE)),
        transforms.ScaleIntensityd("image"),
    ]
    records = [{"image": str(path), "label": int(path.parent.name)} for path in FILES]
    dataset = data.Dataset(records, transforms.Compose(steps))
    loader, training = data.DataLoader(dataset, batch_size=BATCH, shuffle=True, num_workers=WORKERS), Training()
    for _ in range(EPOCHS):
        for batch in loader:
            training.step(batch["image"], batch["label"])
        training.end_epoch()
