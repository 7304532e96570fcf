"""JPEG files in class folders, decoded and augmented with Pillow."""

import os
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

SIDE, MARGIN = 48, 8
SHAPES = ("ellipse", "rectangle", "arc", "line")


class Photos(torch.utils.data.Dataset):
    def __init__(self, root: Path) -> None:
        self.files = sorted(
            path
            for path in root.glob("*/**/*")
            if path.suffix.lower() in (".jpg", ".jpeg", ".png") and not path.name.startswith(".")
        )
        if not self.files:
            raise FileNotFoundError(f"There are no images in class folders such as {root / 'cat' / '1.jpg'}")
        folders = [path.relative_to(root).parts[0] for path in self.files]
        self.classes, self.labels = np.unique(folders, return_inverse=True)

    def __len__(self) -> int:
        return len(self.files)

    def thumbnail(self, index: int) -> Image.Image:
        with Image.open(self.files[index]) as file:
            return ImageOps.fit(file.convert("RGB"), (SIDE + MARGIN, SIDE + MARGIN))

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        left, top = random.randint(0, MARGIN), random.randint(0, MARGIN)
        image = self.thumbnail(index).crop((left, top, left + SIDE, top + SIDE))
        if random.random() < 0.5:
            image = ImageOps.mirror(image)
        image = ImageEnhance.Brightness(image).enhance(random.uniform(0.8, 1.2))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1), int(self.labels[index])


def draw_images(root: Path, each: int = 400) -> None:
    """Four kinds of shape on noisy ground."""
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=root.parent) as draft:  # an interrupted run leaves no half set
        for shape in SHAPES:
            (folder := Path(draft, "images", shape)).mkdir(parents=True)
            for number in range(each):
                ground = generator.integers(0, 110, (40, 40, 3), dtype=np.uint8)
                image = Image.fromarray(ground).resize((256, 256))
                box = [*generator.integers(20, 80, 2).tolist(), *generator.integers(170, 236, 2).tolist()]
                colour = tuple(generator.integers(150, 256, 3).tolist())
                angles = (0, 270) if shape == "arc" else ()
                getattr(ImageDraw.Draw(image), shape)(box, *angles, fill=colour, width=14)
                image.save(folder / f"{number}.jpg", quality=90)
        if not root.exists():
            Path(draft, "images").rename(root)


def make_dataset(root: str | None = None) -> Photos:
    if own := root or os.environ.get("QUICKSTART_IMAGES"):
        return Photos(Path(own).expanduser())
    if not (drawn := Path(__file__).with_name("data")).exists():
        draw_images(drawn)
    return Photos(drawn)
