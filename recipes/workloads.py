"""Datasets and steps that the recipes and the benchmark share.

Decoding, arithmetic and file reads are real. A sleep emulates slow storage or an accelerator.
"""

import fcntl
import functools
import io
import os
import random
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset, IterableDataset, Sampler, TensorDataset, get_worker_info

DATA = Path(__file__).with_name("data")
CLASSES = 10
Sample = tuple[torch.Tensor, int]
Step = Callable[[Any], Any]


def _jpegs(side: int, count: int = 24) -> list[bytes]:
    generator, files = np.random.default_rng(side), []
    for _ in range(count):
        pixels = generator.integers(0, 256, (side // 6, side // 6, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((side, side)).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def _distinct(jpeg: bytes, index: int) -> bytes:
    """The same picture as another file. A few stand in for many, which a cache must not be able to tell."""
    return jpeg + index.to_bytes(8, "little")


def _made(name: str, content: Callable[[], Iterator[bytes]]) -> Path:
    """A data file, written on first use."""
    if not (path := DATA / name).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with (draft := path.with_name(f"{os.getpid()}.tmp")).open("wb") as file:
            file.writelines(content())
        draft.replace(path)
    return path


class _Counted(Dataset):
    length: int

    def __len__(self) -> int:
        return self.length


class Jpegs(_Counted):
    """Decode, crop and resize, as ImageNet training does. With `decoded`, the decoder costs nothing."""

    def __init__(self, length: int = 200_000, side: int = 320, out: int = 64, decoded: bool = False) -> None:
        self.length, self.side, self.out, self.files = length, side, out, _jpegs(side)
        self.ready = [self.decode(file) for file in self.files] if decoded else None

    def decode(self, file: bytes) -> np.ndarray:
        left, top = (random.randrange(self.side // 8) for _ in range(2))
        box = left, top, left + self.side * 7 // 8, top + self.side * 7 // 8
        return np.array(Image.open(io.BytesIO(file)).resize((self.out, self.out), Image.Resampling.BILINEAR, box))

    def __getitem__(self, index: int) -> Sample:
        which = index % len(self.files)
        pixels = self.ready[which] if self.ready else self.decode(_distinct(self.files[which], index))
        return torch.from_numpy(pixels).permute(2, 0, 1), index % CLASSES


class FloatJpegs(Jpegs):
    """The same as normalised floats, which is what most pipelines hand over."""

    def __getitem__(self, index: int) -> Sample:
        pixels, label = super().__getitem__(index)
        return pixels.contiguous().float().div_(255).sub_(0.45).div_(0.225), label


def image_folder(side: int = 400, repeats: int = 2000) -> Dataset:
    """torchvision's own ImageFolder, with the transforms of its classification reference."""
    from torchvision import datasets, transforms

    for number, content in enumerate(_jpegs(side)):
        _made(f"folder-{side}/{number % CLASSES}/{number}.jpg", functools.partial(iter, [content]))
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    steps += [transforms.ConvertImageDtype(torch.float), transforms.Normalize([0.45] * 3, [0.225] * 3)]
    folder = datasets.ImageFolder(DATA / f"folder-{side}", transforms.Compose(steps))
    folder.samples *= repeats
    return folder


class Detections(Jpegs):
    """Images of several sizes, each with its own number of boxes. `as_lists` collates them."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        image = Image.open(io.BytesIO(_distinct(self.files[index % len(self.files)], index)))
        height, count = self.side - 16 * random.randrange(4), 1 + index % 12
        pixels = torch.from_numpy(np.array(image)[:height]).permute(2, 0, 1).contiguous().float().div_(255)
        corners = torch.rand(count, 2, 2).sort(1).values.flatten(1) * height
        return pixels, {"boxes": corners, "labels": torch.randint(CLASSES, (count,))}


def as_lists(samples: list[Any]) -> tuple[Any, ...]:
    return tuple(zip(*samples, strict=True))


class Sentences(_Counted):
    """Text that is split and hashed into tokens as it is read, from a corpus of Python objects."""

    def __init__(self, length: int = 200_000, tokens: int = 128) -> None:
        self.length, self.tokens = length, tokens
        texts = [" ".join(map(str, random.Random(seed).sample(range(10**5), tokens))) for seed in range(64)]
        self.rows = [{"text": texts[index % 64], "tags": [index % CLASSES]} for index in range(length)]

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        ids = [zlib.crc32(word.encode()) % 30_000 for word in self.rows[index]["text"].split()]
        return torch.tensor(ids), torch.ones(len(ids), dtype=torch.int64), self.rows[index]["tags"][0]


class PackedFaces(_Counted):
    """Faces in one record file, each aligned with matrix products, for which BLAS starts a thread pool."""

    def __init__(self, length: int = 200_000, side: int = 160, products: int = 4) -> None:
        self.length, self.side, self.products = length, side, products
        records = _jpegs(side)
        self.path, self.offsets = _made(f"faces-{side}.rec", lambda: iter(records)), np.cumsum([0, *map(len, records)])
        self.warp = np.random.default_rng(0).random((side, side), dtype=np.float32) / side

    def __getitem__(self, index: int) -> Sample:
        start, end = self.offsets[(which := index % (len(self.offsets) - 1)) : which + 2]
        with self.path.open("rb") as file:
            file.seek(start)
            record = _distinct(file.read(end - start), index)
        face = np.asarray(Image.open(io.BytesIO(record)).convert("L"), dtype=np.float32)
        for _ in range(self.products):
            face = self.warp @ face
        return torch.from_numpy(face[:32, :32].copy()), index % CLASSES


class Features(_Counted):
    """Feature vectors behind emulated storage: a latency, rare slow reads, a shared bandwidth, a slow first use."""

    def __init__(
        self,
        length: int = 200_000,
        latency_ms: float = 0,
        slow_every: int = 0,
        slow_ms: float = 0,
        mb_per_sec: float = 0,
        start_ms: float = 0,
        build_seconds: float = 0,
    ) -> None:
        time.sleep(build_seconds)
        self.length, self.latency, self.start = length, latency_ms / 1000, start_ms / 1000
        self.slow_every, self.slow = slow_every, slow_ms / 1000
        self.path = _made("features.bin", lambda: iter([np.random.default_rng(0).bytes(64 * 2**14)]))
        self.transfer = 2**14 / (mb_per_sec * 1e6) if mb_per_sec else 0
        self.opened_in: int | None = None

    def __getitem__(self, index: int) -> Sample:
        if self.start and self.opened_in != os.getpid():
            time.sleep(self.start)
            self.opened_in = os.getpid()
        slow = self.slow_every and zlib.crc32(str(index).encode()) % self.slow_every == 0
        wait = self.latency + (self.slow if slow else 0)
        if wait:
            time.sleep(wait)
        with self.path.open("rb", buffering=0) as file:
            if self.transfer:
                fcntl.flock(file, fcntl.LOCK_EX)  # reads queue for the one disk
                time.sleep(self.transfer)
            file.seek(index % 64 * 2**14)
            return torch.frombuffer(bytearray(file.read(2**14)[:256]), dtype=torch.uint8), index % CLASSES


class EpochFeatures(Features):
    """Its samples depend on `set_epoch`, which reaches persistent workers only if `shared`."""

    def __init__(self, shared: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.clock = torch.zeros((), dtype=torch.int64).share_memory_() if shared else np.zeros((), dtype=np.int64)

    def set_epoch(self, epoch: int) -> None:
        self.clock[...] = epoch

    def __getitem__(self, index: int) -> Sample:
        return super().__getitem__(index + int(self.clock))


class FeatureStream(IterableDataset):
    """Features read in order. Unless `sharded`, every worker reads them all."""

    def __init__(self, sharded: bool = False, **options: Any) -> None:
        self.features, self.sharded = Features(**options), sharded

    def __iter__(self) -> Iterator[Sample]:
        info = get_worker_info() if self.sharded else None
        for index in range(info.id if info else 0, len(self.features), info.num_workers if info else 1):
            yield self.features[index][0], index


class LargeImages(_Counted):
    """Crops of very large images, in a reader that each process takes `start_ms` to open."""

    def __init__(
        self, length: int = 200_000, side: int = 512, dtype: str = "float32", start_ms: float = 0, read_ms: float = 0
    ) -> None:
        self.length, self.start, self.read, self.opened_in = length, start_ms / 1000, read_ms / 1000, None
        self.image = (torch.rand(3, side + 64, side, generator=torch.Generator().manual_seed(0)) * 255).to(
            getattr(torch, dtype)
        )

    def __getitem__(self, index: int) -> Sample:
        if self.start and self.opened_in != os.getpid():
            time.sleep(self.start)
            self.opened_in = os.getpid()
        if self.read:
            time.sleep(self.read)
        return self.image[:, index % 64 :][:, : self.image.shape[2]], index % CLASSES


class Files(_Counted):
    """One real file for each sample."""

    def __init__(self, length: int = 40_000, kb: int = 48) -> None:
        self.length, self.folder = length, DATA / f"files-{kb}"
        if not (self.folder / str(length - 1)).exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            for index in range(length):
                (self.folder / str(index)).write_bytes(os.urandom(kb * 1024))
            os.sync()

    def evict(self) -> None:
        """Drop the files from the page cache, so that the next read of each is cold."""
        for path in self.folder.iterdir():
            with path.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def __getitem__(self, index: int) -> Sample:
        content = np.frombuffer((self.folder / str(index)).read_bytes(), dtype=np.uint8)
        return torch.from_numpy(content[:1024].copy()), index % CLASSES


def tensors(length: int = 200_000, width: int = 32) -> TensorDataset:
    return TensorDataset(torch.zeros(length, width), torch.zeros(length, dtype=torch.int64))


class Episodes(Sampler):
    """Few-shot episodes as batches: `ways` classes, and `shots` samples of each."""

    def __init__(self, dataset: _Counted, ways: int = 5, shots: int = 6, episodes: int = 100) -> None:
        self.each, self.ways, self.shots, self.episodes = len(dataset) // CLASSES, ways, shots, episodes

    def __len__(self) -> int:
        return self.episodes

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(self.episodes):
            labels = random.sample(range(CLASSES), self.ways)
            yield [CLASSES * row + label for label in labels for row in random.sample(range(self.each), self.shots)]


def accelerator(fixed_ms: float, sample_ms: float = 0, first_seconds: float = 0) -> Step:
    """A step that leaves the CPU idle, as one on a GPU mostly does."""
    delays = [first_seconds]

    def step(batch: Any) -> None:
        time.sleep((fixed_ms + sample_ms * len(batch[0])) / 1000 + (delays.pop() if delays else 0))

    return step


def launching_accelerator(fixed_ms: float) -> Step:
    """A step that needs the CPU all the time, as one does that launches many small kernels."""

    def step(batch: Any) -> None:
        until = time.thread_time() + fixed_ms / 1000
        while time.thread_time() < until:
            pass

    return step


def small_cnn(width: int = 16) -> nn.Module:
    layers = nn.Conv2d(3, width, 3, 2), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, 2), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, CLASSES))


def cpu_training(width: int = 16) -> Step:
    """Real training on the CPU. Under torch.distributed the ranks average their gradients."""
    model = small_cnn(width)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[0] / 255), batch[1]).backward()
        optimizer.step()

    return step
