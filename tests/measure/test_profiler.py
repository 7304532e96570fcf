"""The stages of real libraries' pipelines."""

import numpy as np
import pytest
import torch

from autotune.measure.heartbeat import Heartbeat
from autotune.measure.profiler import BatchRecipe, profile_loading
from autotune.safety.checks.reading import ReadJob


class Transformed(torch.utils.data.Dataset):
    def __init__(self, transform, sample):
        self.transform, self.sample = transform, sample

    def __getitem__(self, index):
        return self.transform(self.sample)


def dearest(dataset):
    return profile_loading(
        torch.utils.data.Subset(dataset, range(9)), BatchRecipe(list, 4, [0, 1]), iter(()), 0.001
    ).hotspots[0]


def test_a_monai_transform_is_named_and_not_the_ones_inside_it():
    monai = pytest.importorskip("monai.transforms")
    chain = monai.Compose([monai.RandFlip(1), monai.RandAffine(1, rotate_range=1), monai.ScaleIntensity()])
    spot = dearest(Transformed(chain, torch.rand(1, 64, 64, 64)))
    assert (spot.stage, spot.name, spot.package) == ("transform", "RandAffine", "monai")


def test_a_torchvision_transform_is_named():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    chain = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomApply([v2.GaussianBlur(21)], 1), v2.CenterCrop(8)])
    spot = dearest(Transformed(chain, torch.rand(3, 200, 200)))
    assert (spot.stage, spot.name, spot.package) == ("transform", "GaussianBlur", "torchvision")


def test_an_albumentations_transform_is_named(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # it would ask the network on import
    library = pytest.importorskip("albumentations")
    chain = library.Compose([library.HorizontalFlip(), library.ElasticTransform(p=1), library.CenterCrop(8, 8)])
    spot = dearest(Transformed(lambda image: chain(image=image), np.zeros((200, 200, 3), np.uint8)))
    assert (spot.stage, spot.name, spot.package) == ("transform", "ElasticTransform", "albumentations")


def test_a_module_in_a_sequential_is_named():
    chain = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.MaxPool2d(15, 1), torch.nn.Flatten())
    spot = dearest(Transformed(chain, torch.rand(3, 100, 100)))
    assert (spot.name, spot.package) == ("MaxPool2d", "torch") and "test_profiler.py:" in spot.place


def test_opencv_is_named_though_it_has_no_python_frames():
    cv2 = pytest.importorskip("cv2")
    content = cv2.imencode(".jpg", np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8))[1]
    spot = dearest(Transformed(lambda each: cv2.imdecode(each, 1), content))
    assert (spot.stage, spot.package) == ("decoding", "cv2")


def test_an_error_of_the_profiler_is_logged_and_the_samples_are_still_read(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr("autotune.safety.checks.reading.profile_loading", lambda *arguments: 1 / 0)
    job = ReadJob([0, 1, 2], 1.0, batched=True, max_samples=3, recipe=BatchRecipe(list, 2, [0, 1]))
    read = job([7, 8, 9], Heartbeat(tmp_path))
    assert len(read.samples) == 3 and read.breakdown is None and "ZeroDivisionError" in caplog.text
