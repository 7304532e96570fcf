"""Pipelines with one slow habit each, shaped after public reports. With `fixed`, each has its usual fix."""

import gc
import io
import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info

from recipes.workloads import DATA, Features, Jpegs, Step, accelerator

LENGTH = 2_000_000


class Long(Dataset):
    def __len__(self) -> int:
        return LENGTH


class Spectrograms(Long):
    def __init__(self) -> None:
        self.arrays = np.random.default_rng(0).random((64, 64, 128), dtype=np.float32)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.arrays[index % 64].copy(), index % 10


def from_lists(samples: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    arrays, labels = zip(*samples, strict=True)
    features = torch.tensor(list(arrays))
    return features, torch.tensor(labels)


def stacked(samples: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    arrays, labels = zip(*samples, strict=True)
    return torch.from_numpy(np.stack(arrays)), torch.tensor(labels)


class Rows(torch.utils.data.TensorDataset):
    def __init__(self) -> None:
        super().__init__(torch.zeros(LENGTH, 32), torch.zeros(LENGTH, dtype=torch.int64))


class IndexedRows(Rows):
    def __getitems__(self, indices: list[int]) -> tuple[torch.Tensor, ...]:
        return self[torch.from_numpy(np.array(indices))]


def as_they_are(samples: Any) -> Any:
    return samples


class Clips(Long):
    """A second of a longer recording, from storage for which the loop needs workers."""

    def __init__(self, fixed: bool = False) -> None:
        self.fixed, self.recording = fixed, np.ones(2**19, dtype=np.float32)

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.002)
        whole = torch.from_numpy(self.recording.copy())
        clip = whole[index % 2**18 :][:4000]
        return clip.clone() if self.fixed else clip


class Table(Long):
    def __init__(self, fixed: bool = False) -> None:
        import pandas as pd

        numbers = np.random.default_rng(0).random((5000, 24), dtype=np.float32)
        self.frame = pd.DataFrame(numbers).add_prefix("x").assign(label=np.arange(5000) % 10, name="row")
        self.fixed, self.numbers, self.labels = fixed, numbers, self.frame["label"].to_numpy()

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if self.fixed:
            return torch.from_numpy(self.numbers[index % 5000]), int(self.labels[index % 5000])
        row = self.frame.iloc[index % 5000]
        return torch.from_numpy(row.to_numpy()[:24].astype(np.float32)), int(row["label"])


class Slices(Long):
    """HDF5, in compressed chunks of 64 samples or of one."""

    def __init__(self, fixed: bool = False) -> None:
        import h5py

        self.path, self.file = DATA / f"slices-{fixed}.h5", None
        if not self.path.exists():
            DATA.mkdir(exist_ok=True)
            with h5py.File(self.path, "w") as file:
                pixels = np.random.default_rng(0).integers(0, 64, (8192, 96, 96), dtype=np.uint8)
                file.create_dataset("x", data=pixels, chunks=(1 if fixed else 64, 96, 96), compression="gzip")

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        import h5py

        self.file = self.file or h5py.File(self.path, rdcc_nbytes=2**20)["x"]
        pixels = self.file[index % 8192]
        return torch.from_numpy(pixels), index % 10


class Videos(Long):
    """The first frame of a clip, from a decoder with the threads that it would take on a 16-core machine."""

    def __init__(self, fixed: bool = False) -> None:
        import av

        self.threads, file = 1 if fixed else 16, io.BytesIO()
        with av.open(file, "w", "mp4") as container:
            stream = container.add_stream("libx264", 25, {"bf": "0"}, width=320, height=240)
            ground = np.random.default_rng(0).integers(0, 256, (30, 40, 3), dtype=np.uint8)
            for shift in range(32):
                pixels = np.roll(np.array(Image.fromarray(ground).resize((320, 240))), 3 * shift, 1)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            container.mux(stream.encode())
        self.clip = file.getvalue()

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        import av

        with av.open(io.BytesIO(self.clip)) as container:
            stream = container.streams.video[0]
            stream.thread_type, stream.thread_count = "AUTO", self.threads
            frame = next(container.decode(stream))
            return torch.from_numpy(frame.to_ndarray()[:32, :32].copy()), index % 10


def collecting(fixed_ms: float, fixed: bool = False) -> Step:
    inner = accelerator(fixed_ms)

    def step(batch: Any) -> None:
        inner(batch)
        if not fixed:
            gc.collect()

    return step


class Buffered(IterableDataset):
    """A short epoch behind a shuffle buffer. The fix lets it give samples once it has a few."""

    def __init__(self, fixed: bool = False) -> None:
        self.features, self.least = Features(1600, latency_ms=0.5), 16 if fixed else 800

    def __iter__(self) -> Iterator[Any]:
        info, buffer = get_worker_info(), []
        for index in range(info.id if info else 0, len(self.features), info.num_workers if info else 1):
            buffer.append((self.features[index][0], index))
            if len(buffer) >= self.least:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer


class Balanced(Sampler):
    """It counts the classes of a large label list, at each epoch's start or once."""

    def __init__(self, dataset: Any, fixed: bool = False) -> None:
        self.length, self.labels = len(dataset), [index % 100 for index in range(6_000_000)]
        self.counts = self.count() if fixed else None

    def count(self) -> dict[int, int]:
        counts: dict[int, int] = {}
        for label in self.labels:
            counts[label] = counts.get(label, 0) + 1
        return counts

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        counts = self.counts or self.count()
        yield from torch.multinomial(torch.ones(self.length) / counts[0], self.length).tolist()


class Flip:
    def __call__(self, image: Image.Image) -> Image.Image:
        return ImageOps.mirror(image)


class Denoise:
    def __call__(self, image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.MedianFilter(3))


class Crop:
    def __call__(self, image: Image.Image) -> Image.Image:
        return image.crop((0, 0, 40, 40))


class Augmented(Jpegs):
    """The fix crops first."""

    def __init__(self, fixed: bool = False) -> None:
        super().__init__(LENGTH, side=160)
        self.transforms = [Flip(), Crop(), Denoise()] if fixed else [Flip(), Denoise(), Crop()]

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(io.BytesIO(self.files[index % len(self.files)]))
        for transform in self.transforms:
            image = transform(image)
        return torch.from_numpy(np.array(image)), index % 10
