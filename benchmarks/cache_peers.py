"""The cache beside MONAI's `CacheDataset` and Ultralytics' `cache=ram`, each on its own library's pipeline."""

import gzip
import importlib.util
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from autotune.config.knobs import WORKER_BOOSTS
from autotune.config.settings import Settings, with_knobs
from autotune.loading.boosts import install_boosts
from benchmarks import real_files
from benchmarks.cache import interleaved

_STEP_MS = 10
Pipeline = tuple[Callable[[bool], Any], dict[str, Any]]  # makes the dataset with or without the library's own cache


def _monai() -> Pipeline:
    """The transforms of MONAI's spleen tutorial, on smaller volumes."""
    import nibabel
    from monai import data, transforms

    def scan(kind: type, high: int) -> Callable[[np.random.Generator], bytes]:
        return lambda chance: gzip.compress(
            nibabel.Nifti1Image(
                chance.integers(0, high, (96, 96, 48)).astype(kind), np.diag([1, 1, 2.5, 1])
            ).to_bytes(),
            1,
        )

    images = real_files.write_files("spleen.nii.gz", 64, scan(np.int16, 200))
    labels = real_files.write_files("spleen-labels.nii.gz", 64, scan(np.uint8, 2))
    records, keys = (
        [{"image": image, "label": label} for image, label in zip(images, labels, strict=True)],
        ["image", "label"],
    )

    def make(is_cached: bool) -> Any:
        steps = [
            transforms.LoadImaged(keys),
            transforms.EnsureChannelFirstd(keys),
            transforms.ScaleIntensityRanged("image", -57, 164, 0, 1, clip=True),
            transforms.CropForegroundd(keys, "image", allow_smaller=True),
            transforms.Orientationd(keys, "RAS"),
            transforms.Spacingd(keys, (1.5, 1.5, 2.0), mode=("bilinear", "nearest")),
            transforms.RandCropByPosNegLabeld(keys, "label", (32, 32, 32), num_samples=2, image_key="image"),
        ]
        if is_cached:
            return data.CacheDataset(records, transforms.Compose(steps), num_workers=2, progress=False)
        return data.Dataset(records, transforms.Compose(steps))

    return make, {"batch_size": 2, "collate_fn": data.list_data_collate}


def _ultralytics() -> Pipeline:
    """YOLO's training dataset with its default augmentations, mosaics included, at 320 pixels."""
    from ultralytics.cfg import get_cfg
    from ultralytics.data.dataset import YOLODataset

    paths = real_files.write_files("yolo/images/all.jpg", 480, real_files.jpeg(640, 480, 14))
    for path in paths:
        (label := Path(path.replace("/images/", "/labels/")).with_suffix(".txt")).parent.mkdir(
            parents=True, exist_ok=True
        )
        label.write_text("0 0.5 0.5 0.3 0.4\n")
    options = {"imgsz": 320, "hyp": get_cfg(), "data": {"names": {0: "thing"}, "channels": 3}, "batch_size": 16}
    folder = str(Path(paths[0]).parent.parent)

    def make(is_cached: bool) -> Any:
        return YOLODataset(img_path=folder, cache="ram" if is_cached else False, **options)

    return make, {"batch_size": 16, "collate_fn": YOLODataset.collate_fn}


def cache_peers(seed: int, names: list[str]) -> Iterator[str]:
    """Each runs where it is installed. The peer fills its cache before training, and ours in the first epochs."""
    install_boosts()
    for name, pipeline in {"monai": _monai, "ultralytics": _ultralytics}.items():
        if name not in (names or [name]) or not importlib.util.find_spec(name):
            continue
        make, arguments = pipeline()
        plain, began = make(False), time.perf_counter()
        theirs, filling = make(True), time.perf_counter() - began

        def rival(dataset: Any, epochs: int, arguments: dict[str, Any] = arguments, **boosts: Any) -> Any:
            settings = with_knobs(Settings(2, persistent_workers=True, worker_threads=1), **boosts)
            return lambda: DataLoader(dataset, **settings.loader_kwargs(shuffle=True, **arguments)), epochs

        rivals = {"plain": rival(plain, 2), "its own cache": rival(theirs, 2)}
        rivals["with the other boosts"] = rival(theirs, 2, **WORKER_BOOSTS)
        rivals |= {scope: rival(plain, 3, cache=scope, **WORKER_BOOSTS) for scope in ("files", "all")}
        rates = {each: epochs[-1] for each, epochs in interleaved(rivals, _STEP_MS).items()}
        gains = ", ".join(f"{each} {rate / rates['plain']:.2f}x" for each, rate in rates.items() if each != "plain")
        yield f"{name}: plain {rates['plain']:.0f}/s; {gains}; its own takes {filling:.1f} s before training"
