"""A JPEG pipeline with the classic alternatives, for the recipes and the benchmark of `search.choices`."""

import io
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

DATA = Path(__file__).with_name("data")
RAM_DISK = Path("/dev/shm/autotune-recipes")
Decoder = Callable[[bytes], np.ndarray]  # to height x width x RGB


def pillow() -> Decoder:
    from PIL import Image

    return lambda content: np.array(Image.open(io.BytesIO(content)))


def pillow_simd() -> Decoder:
    """It has Pillow's own name, so it is installed into a folder of its own, which must come first."""
    if not (folder := DATA / "pillow-simd").exists():
        raise ImportError("Pillow-SIMD is not in recipes/data/pillow-simd")
    sys.path.insert(0, str(folder))
    return pillow()


def opencv() -> Decoder:
    import cv2

    return lambda content: cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)


def torchvision() -> Decoder:
    from torchvision.io import decode_jpeg

    return lambda content: decode_jpeg(torch.frombuffer(bytearray(content), dtype=torch.uint8)).permute(1, 2, 0).numpy()


def turbojpeg() -> Decoder:
    from turbojpeg import TJPF_RGB, TurboJPEG

    decoder = TurboJPEG()
    return lambda content: decoder.decode(content, TJPF_RGB)


DECODERS = {each.__name__: each for each in (pillow, pillow_simd, opencv, torchvision, turbojpeg)}


def files(side: int, count: int) -> list[Path]:
    """Drawn on first use."""
    from PIL import Image

    if not (folder := DATA / f"pictures-{side}-{count}").exists():
        DATA.mkdir(exist_ok=True)
        draft, generator = Path(tempfile.mkdtemp(dir=DATA)), np.random.default_rng(0)
        for number in range(count):
            pixels = generator.integers(0, 256, (side // 12, side // 12, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((side, side)).save(draft / f"{number}.jpg", quality=90)
        draft.rename(folder)
    return sorted(folder.iterdir())


def _from_the_disk(path: Path) -> bytes:
    """It drops the file from the page cache again, as data that is larger than the memory would."""
    with path.open("rb", buffering=0) as file:
        content = file.read()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return content


def normalised(pixels: torch.Tensor) -> torch.Tensor:
    return (pixels.float() / 255 - 0.45) / 0.225


class Pictures(torch.utils.data.Dataset):
    """`place` is disk, ram or preloaded. `normalise` is workers, or step for bytes."""

    def __init__(
        self,
        decoder: str = "pillow",
        place: str = "preloaded",
        normalise: str = "step",
        side: int = 256,
        crop: int = 224,
        count: int = 256,
    ) -> None:
        self.decode, self.crop, self.normalises = DECODERS[decoder](), crop, normalise == "workers"
        self.items: list[Any] = files(side, count)
        self.read = {"disk": _from_the_disk, "ram": Path.read_bytes, "preloaded": bytes}[place]
        if place == "ram":
            (folder := RAM_DISK / self.items[0].parent.name).mkdir(parents=True, exist_ok=True)
            self.items = [Path(shutil.copy(path, folder)) for path in self.items]
        elif place == "preloaded":
            self.items = [path.read_bytes() for path in self.items]

    def __len__(self) -> int:
        return 500_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        pixels = self.decode(self.read(self.items[index % len(self.items)]))
        image = torch.from_numpy(pixels[: self.crop, : self.crop]).permute(2, 0, 1)
        return normalised(image) if self.normalises else image, index % 10


def accelerator(milliseconds: float) -> Callable[[Any], None]:
    """A sleep in place of a GPU, after reading the batch as a copy to one would. A GPU normalises in no time."""

    def step(batch: Any) -> None:
        batch[0].numpy().reshape(-1)[::512].sum()
        time.sleep(milliseconds / 1000)

    return step
