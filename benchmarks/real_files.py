"""Six jobs on real files, each also with a cache made by hand. Nothing here imports autotune."""

import dataclasses
import fcntl
import functools
import io
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from recipes.workloads import DATA

_DIFFERENT = 8  # contents in a folder, each saved under many names


def write_files(name: str, count: int, content: Callable[[np.random.Generator], bytes]) -> list[str]:
    """Return the paths of `count` files such as `photos/0/17.jpg`, and write those that are missing."""
    folder, suffix = name.split(".", 1)
    paths = [DATA / f"{folder}-{count}" / str(number % 10) / f"{number}.{suffix}" for number in range(count)]
    if not paths[-1].exists():
        contents = [content(np.random.default_rng(seed)) for seed in range(_DIFFERENT)]
        for number, path in enumerate(paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents[number % _DIFFERENT])
    return list(map(str, paths))


def _picture(chance: np.random.Generator, width: int, height: int, grain: float) -> np.ndarray:
    """Patches of colour, with the fine grain that makes a photograph's file large."""
    coarse = cv2.resize(chance.integers(0, 256, (height // 12, width // 12, 3), dtype=np.uint8), (width, height))
    return (coarse + chance.normal(0, grain, (height, width, 1))).clip(0, 255).astype(np.uint8)


def jpeg(width: int, height: int, grain: float) -> Callable[[np.random.Generator], bytes]:
    quality = [cv2.IMWRITE_JPEG_QUALITY, 94]
    return lambda chance: cv2.imencode(".jpg", _picture(chance, width, height, grain), quality)[1].tobytes()


def _saved(save: Callable[..., Any], *arguments: Any, **options: Any) -> bytes:
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def _folder(paths: list[str], fixed: list[Any], random_steps: list[Any], by_hand: bool) -> Dataset:
    from torchvision import datasets, transforms

    last = [transforms.PILToTensor(), transforms.ConvertImageDtype(torch.float)]
    steps = [*random_steps, transforms.RandomHorizontalFlip(), *last, transforms.Normalize([0.45] * 3, [0.225] * 3)]
    folder = datasets.ImageFolder(Path(paths[0]).parent.parent, transforms.Compose([*fixed, *steps]))
    if by_hand:
        images = {path: transforms.Compose(fixed)(folder.loader(path)) for path in paths}
        folder.loader, folder.transform = images.__getitem__, transforms.Compose(steps)
    return folder


def image_folder(by_hand: bool = False, count: int = 1600) -> Dataset:
    """torchvision's ImageFolder and its reference's transforms, on JPEGs of ImageNet's usual size: 110 KB."""
    from torchvision import transforms

    return _folder(
        write_files("pictures.jpg", count, jpeg(500, 375, 14)), [], [transforms.RandomResizedCrop(224)], by_hand
    )


def photos(by_hand: bool = False, count: int = 480) -> Dataset:
    """Photographs of two megapixels, which the chain first makes small."""
    from torchvision import transforms

    paths = write_files("photos.jpg", count, jpeg(1600, 1200, 3))
    return _folder(paths, [transforms.Resize(256)], [transforms.RandomCrop(224)], by_hand)


class _Job(Dataset):
    """A dataset whose method `load` does the work that repeats."""

    def __init__(self, paths: list[str], by_hand: bool) -> None:
        self.paths = paths
        if by_hand:
            self.load = list(map(self.load, range(len(paths)))).__getitem__

    def __len__(self) -> int:
        return len(self.paths)


class Segmentation(_Job):
    """OpenCV reads a PNG and its mask, which get the same random crop."""

    def __init__(self, by_hand: bool = False, count: int = 640) -> None:
        def mask(chance: np.random.Generator) -> bytes:
            classes = chance.integers(0, 19, (12, 16), dtype=np.uint8)
            return _saved(Image.fromarray(classes).resize((640, 480), Image.Resampling.NEAREST).save, "PNG")

        self.masks = write_files("masks.png", count, mask)
        paths = write_files(
            "scenes.png", count, lambda chance: cv2.imencode(".png", _picture(chance, 640, 480, 2))[1].data
        )
        super().__init__(paths, by_hand)

    def load(self, index: int) -> Any:
        return cv2.imread(self.paths[index]), cv2.imread(self.masks[index], cv2.IMREAD_GRAYSCALE)

    def __getitem__(self, index: int) -> Any:
        top, left = random.randrange(480 - 256), random.randrange(640 - 256)
        image, mask = (torch.from_numpy(each[top : top + 256, left : left + 256].copy()) for each in self.load(index))
        return image.permute(2, 0, 1).float().div_(255), mask.long()


class Speech(_Job):
    """A method reads six seconds of FLAC, resamples them, and takes their spectrogram. A random span is then masked."""

    def __init__(self, by_hand: bool = False, count: int = 800) -> None:
        import soundfile

        def recording(chance: np.random.Generator) -> bytes:
            wave = np.convolve(chance.normal(0, 0.1, 6 * 44100), np.ones(9) / 9, "same")
            return _saved(soundfile.write, wave, 44100, format="FLAC")

        from scipy import signal

        self.window, self.bands = torch.hann_window(400), torch.linspace(0, 1, 80 * 201).view(80, 201)
        self.soundfile, self.signal = soundfile, signal
        super().__init__(write_files("speech.flac", count, recording), by_hand)

    def load(self, index: int) -> Any:
        wave = self.signal.resample_poly(self.soundfile.read(self.paths[index], dtype="float32")[0], 160, 441)
        power = torch.stft(torch.from_numpy(wave), 400, 160, window=self.window, return_complex=True).abs() ** 2
        return (self.bands @ power).log()

    def __getitem__(self, index: int) -> Any:
        features, start = self.load(index).clone(), random.randrange(500)
        features[:, start : start + 40] = 0
        return features, index % 10


def normalised_scan(path: str) -> np.ndarray:
    with np.load(path) as archive:
        scan = archive["scan"].astype(np.float32).clip(-800, 800)
    return (scan - scan.mean()) / scan.std()


class Scans(_Job):
    """A function reads a compressed volume and normalises it. A random cube is cut out of that."""

    def __init__(self, by_hand: bool = False, count: int = 480) -> None:
        def volume(chance: np.random.Generator) -> bytes:
            return _saved(np.savez_compressed, scan=chance.normal(0, 300, (96, 96, 80)).astype(np.int16))

        super().__init__(write_files("scans.npz", count, volume), by_hand)

    def load(self, index: int) -> Any:
        return normalised_scan(self.paths[index])

    def __getitem__(self, index: int) -> Any:
        cube = tuple(slice(start := random.randrange(32), start + 48) for _ in range(3))
        return torch.from_numpy(self.load(index)[cube].copy()), index % 10


class SlowFeatures(_Job):
    """Feature files of 64 KB. Sleeps emulate a disk with 2 ms of latency and 50 MB/s, which all workers share."""

    def __init__(self, by_hand: bool = False, count: int = 1920) -> None:
        content = functools.partial(_saved, np.save)
        super().__init__(write_files("features.npy", count, lambda chance: content(chance.random(2**14, "f"))), by_hand)

    def load(self, index: int) -> Any:
        time.sleep(0.002)
        with open(self.paths[0], "rb") as disk:
            fcntl.flock(disk, fcntl.LOCK_EX)
            time.sleep(2**16 / 50e6)
        return torch.from_numpy(np.load(self.paths[index]))

    def __getitem__(self, index: int) -> Any:
        return self.load(index), index % 10


@dataclasses.dataclass(frozen=True)
class Job:
    dataset: Callable[..., Dataset]
    batch_size: int
    step_ms: float  # a sleep stands in for the accelerator
    workers: tuple[int, ...] = (2, 3)  # for the sweep


JOBS = {
    "image-folder": Job(image_folder, 32, 10),
    "photos": Job(photos, 16, 15),
    "segmentation": Job(Segmentation, 8, 8),
    "speech": Job(Speech, 16, 10),
    "scans": Job(Scans, 8, 8),
    "features": Job(SlowFeatures, 32, 8, (4, 8)),
}
