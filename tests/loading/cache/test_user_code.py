"""`cache: all`: what is kept of the user's code, and that no random draw, change or side effect is lost."""

import functools
import gc
import itertools
import logging
import multiprocessing
import os
import pickle
import random
import sys
import time

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torch.utils.data import ConcatDataset, Dataset, Subset, get_worker_info

from autotune import AutotuneWarning
from autotune.loading.boosts import set_cache_limit
from autotune.loading.cache import calls
from autotune.loading.cache.state import arguments_digest
from autotune.loading.cache.store import Store
from tests.loading.boosts.batches import boosted
from tests.loading.cache.conftest import epochs, hits, settle, store, take_long

pytestmark = pytest.mark.usefixtures("eager")
COUNT, SCALE = 24, [1]


def dear(seed):
    take_long()
    return np.random.default_rng(seed).random(50) * SCALE[0]


class Samples(Dataset):
    """A dataset whose method `load` is the test's own function, and whose samples get noise after it."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        sample = self.load(index)
        sample += random.random()  # in place, and so on the copy that a hit gave
        return sample


def with_load(load, **attributes):
    load.__qualname__ = "load"
    return type("Own", (Samples,), {"load": load, "__module__": __name__})(**attributes)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_outermost_call_that_is_not_random_is_kept(workers):
    dataset = with_load(lambda self, index: dear(index) + self.offset, offset=2)
    assert epochs(dataset, "all", 4, workers) == epochs(dataset, None, 4, workers)
    assert list(hits(dataset)) == ["load"] and hits(dataset)["load"] >= 2 * COUNT


class Whole(Samples):
    def __getitem__(self, index):
        return {"image": torch.from_numpy(dear(index + self.start)), "name": str(index)}


@pytest.mark.parametrize("persistent", [False, True])
def test_whole_samples_are_kept_through_torchs_wrappers_and_datasets_are_told_apart(persistent):
    dataset = Subset(ConcatDataset([Whole(start=0), Whole(start=100)]), range(1, 2 * COUNT))
    arguments = {"workers": 2, "persistent_workers": persistent}
    assert epochs(dataset, "all", **arguments) == epochs(dataset, None, **arguments)
    assert hits(dataset)["Whole.__getitem__"] >= 2 * COUNT
    twin = Subset(ConcatDataset([Whole(start=7), Whole(start=100)]), range(1, 2 * COUNT))
    assert epochs(twin, "all", 1) == epochs(twin, None, 1)


def test_files_alone_keeps_none_of_the_users_code():
    epochs(dataset := Whole(start=0), "files")
    assert not hits(dataset)


def peeked(self):
    with torch.random.fork_rng():
        return float(torch.rand(()))


def peeked_in_numpy(self):
    state, value = np.random.get_state(), np.random.rand()
    np.random.set_state(state)
    return value


DRAWS = {
    "python": lambda self: random.random(),
    "numpy": lambda self: np.random.rand(),
    "torch": lambda self: float(torch.rand(())),
    "its own": lambda self: self.rng.random(),
    "undone in torch": peeked,
    "undone in numpy": peeked_in_numpy,
    "the worker's seed": lambda self: get_worker_info().seed % 1000 / 1000,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("is_for_one_sample", [False, True])
def test_a_rare_augmentation_is_never_frozen(draw, is_for_one_sample):
    def load(self, index):
        chance = draw(self) if index == 17 or not is_for_one_sample else 1
        return dear(index) + (chance if is_for_one_sample else chance < 0.03)

    def run(scope):
        return epochs(dataset := with_load(load, rng=np.random.default_rng(0)), scope, 4, workers=1), hits(dataset)

    (cached, places), (plain, _) = run("all"), run(None)
    assert cached == plain and list(places) == ["load" if is_for_one_sample else "dear"]


ENTROPY = {
    "a new generator": lambda: np.random.default_rng().random(),
    "a new RandomState": lambda: np.random.RandomState().rand(),
    "a new Random": lambda: random.Random().random(),
    "the system's": lambda: random.SystemRandom().random(),
    "urandom": lambda: os.urandom(1)[0],
    "the time": lambda: time.time(),
    "OpenCV's": lambda: cv2.randu(np.zeros(1), 0, 1)[0],
}


@pytest.mark.parametrize("draw", ENTROPY.values(), ids=ENTROPY)
def test_randomness_from_no_known_generator_is_seen_although_it_changed_nothing(draw):
    epochs(dataset := with_load(lambda self, index: dear(index) + (draw() < -1)), "all")
    assert list(hits(dataset)) == ["dear"]


def in_list(self, index):
    self.marks[index] += 1


def in_array(self, index):
    self.array[index] += 1


def counter(self, index):
    self.count += 1


def in_class(self, index):
    type(self).total += 1


def to_file(self, index):
    with open("log", "a") as file:
        file.write(f"{index}\n")


EFFECTS = {
    "a counter": counter,
    "a counter in the class": in_class,
    "a list that grows": lambda self, index: self.notes.append(index),
    "deep in a long list": in_list,
    "deep in an array": in_array,
    "an iterator": lambda self, index: next(self.source),
    "a file": to_file,
    "a file, natively": lambda self, index: cv2.imwrite(f"{len(os.listdir())}.png", np.ones((2, 2), np.uint8)),
    "an open descriptor": lambda self, index: os.write(self.descriptor, b"x"),
    "a print": lambda self, index: print(index),
    "a log": lambda self, index: logging.getLogger("script").warning(index),
}


@pytest.mark.parametrize("effect", EFFECTS.values(), ids=EFFECTS)
@pytest.mark.parametrize("is_for_one_sample", [False, True])
def test_no_side_effect_is_skipped(effect, is_for_one_sample, tmp_path, capsys, caplog, monkeypatch):
    def load(self, index):
        if index == 17 or not is_for_one_sample:
            self.effect(index)
        return dear(index)

    def run(scope):
        (folder := tmp_path / str(scope)).mkdir()
        held = {"source": itertools.count()} if effect is EFFECTS["an iterator"] else {}
        monkeypatch.chdir(folder)
        with open("raw", "wb") as raw:
            dataset = with_load(
                load, count=0, notes=[], marks=[0] * 999, array=np.zeros(999), descriptor=raw.fileno(), **held
            )
            type(dataset).effect, type(dataset).total = effect, 0
            samples = epochs(dataset, scope, 4)
        caplog.records[:], logged = [], len(caplog.records)
        state = dataset.count, dataset.total, dataset.notes, dataset.marks, dataset.array.tolist(), repr(held)
        return (
            samples,
            state,
            {each.name: each.read_bytes() for each in folder.iterdir()},
            capsys.readouterr().out,
            logged,
        )

    assert run("all") == run(None)


CHANGES = {
    "an attribute": lambda dataset, epoch: setattr(dataset, "level", epoch),
    "a label in a long list": lambda dataset, epoch: dataset.rows[17].update(label=epoch),
    "an element of an array": lambda dataset, epoch: dataset.array.put(17, epoch),
    "shared memory": lambda dataset, epoch: dataset.clock.fill_(epoch),
    "a global": lambda dataset, epoch: SCALE.__setitem__(0, 1 + epoch),
    "a file": lambda dataset, epoch: (dataset.path.write_text(str(epoch)), settle()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_change_to_the_dataset_drops_what_depends_on_it(change, workers, tmp_path):
    def load(self, index):
        label = self.rows[index]["label"] + self.array[index] + int(self.clock) + int(self.path.read_text())
        return dear(index) + self.level + label

    (path := tmp_path / "level").write_text("0")
    rows, clock = [{"label": 0} for _ in range(999)], torch.zeros(()).share_memory_()
    dataset = with_load(load, level=0, rows=rows, array=np.zeros(999), clock=clock, path=path)
    settle()

    def run(scope):
        return epochs(dataset, scope, 5, workers, between=lambda epoch: epoch in (0, 3) and change(dataset, epoch))

    try:
        assert run("all") == run(None) and hits(dataset)["load"] >= 2 * COUNT
    finally:
        SCALE[0] = 1


def test_without_workers_a_change_deep_in_a_list_shows_in_the_next_batch():
    def run(scope):
        dataset = with_load(lambda self, index: dear(index) + self.rows[index][0], rows=[[0] for _ in range(999)])
        random.seed(0)
        loader, seen = boosted(dataset, 0, boosts={"cache": scope} if scope else {}), []
        for epoch in range(3):
            for batch in loader:
                seen.append(batch.tolist())
                dataset.rows[17][0] += epoch == 2
        return seen

    assert run("all") == run(None)


def test_what_getitem_sets_for_a_method_is_seen_and_what_it_only_counts_is_no_obstacle():
    class Counting(Samples):
        def __getitem__(self, index):
            self.calls += 1
            self.size = random.choice([1, 2]) if self.is_random else 1
            return self.load(index)

        def load(self, index):
            return dear(index) * self.size

    for is_random, place in ((True, "dear"), (False, "load")):
        dataset = Counting(calls=0, is_random=is_random, name=place)
        assert epochs(dataset, "all", 4) == epochs(dataset, None, 4) and dataset.calls == 8 * COUNT
        assert [name.rpartition(".")[2] for name in hits(dataset)][-1] == place


def test_a_function_that_changes_its_argument_is_not_kept():
    def fill(record):
        record["value"] = dear(record["index"])

    def load(self, index):
        fill(record := {"index": index})
        return record["value"] + random.random()

    dataset = with_load(load)
    dataset.fill = fill
    assert epochs(dataset, "all") == epochs(dataset, None)


def test_a_function_with_random_arguments_gives_its_memory_back():
    dataset = with_load(lambda self, index: self.crop(index, random.random()))
    type(dataset).crop = lambda self, index, start: np.full(20_000, start) + dear(index)[0]
    assert epochs(dataset, "all", 5) == epochs(dataset, None, 5)
    assert list(hits(dataset)) == ["dear"] and store().used < COUNT * 160_000 / 4


def test_a_place_that_stores_nearly_all_in_the_second_epoch_is_not_taken_for_one_of_those(monkeypatch):
    monkeypatch.setattr(calls, "FIRST_EPOCH_COST", 0.0)
    monkeypatch.setattr(calls, "_FREE_SECONDS", 0.005)
    monkeypatch.setattr(Store, "write", lambda *arguments, write=Store.write: (take_long(), write(*arguments))[1])
    epochs(dataset := with_load(lambda self, index: dear(index)), "all", 4)
    assert 2 * COUNT < hits(dataset)["load"] < 2 * COUNT + 3


def test_a_hit_that_is_wrong_is_caught_and_named(monkeypatch):
    dataset = with_load(lambda self, index: dear(index) + int(os.environ["LEVEL"]))

    def run(scope):
        return epochs(dataset, scope, between=lambda epoch: monkeypatch.setenv("LEVEL", str(epoch)))

    with pytest.warns(AutotuneWarning, match="load gave another result"):
        assert run("all") == run(None)


def test_where_not_all_fits_the_place_that_saves_most_for_its_memory_is_kept():
    set_cache_limit(2**21)
    dataset = with_load(lambda self, index: np.tile(dear(index), 1000))
    assert epochs(dataset, "all", 4) == epochs(dataset, None, 4)
    assert list(hits(dataset)) == ["dear"]


def test_seeding_is_not_skipped_although_it_leaves_the_generator_as_it_was():
    dataset = with_load(lambda self, index: (index % 4 or np.random.seed(0), dear(index))[1])
    assert epochs(dataset, "all") == epochs(dataset, None)


def test_an_array_in_shared_memory_is_seen_by_persistent_workers():
    labels = np.frombuffer(multiprocessing.RawArray("d", 999))
    dataset = with_load(lambda self, index: dear(index) + self.labels[index], labels=labels)

    def run(scope):
        return epochs(dataset, scope, 4, 1, lambda epoch: labels.fill(epoch // 3), persistent_workers=True)

    assert run("all") == run(None) and hits(dataset)["load"] >= COUNT


class Settings:
    names = frozenset({"a", "b", "c"})

    @functools.cached_property
    def scale(self):
        return 2


def test_a_table_of_pandas_and_a_cached_property_are_no_obstacle():
    table = pytest.importorskip("pandas").DataFrame({"y": range(COUNT)})
    dataset = with_load(lambda self, at: dear(at) * self.held.scale + self.table["y"][at], table=table, held=Settings())
    assert epochs(dataset, "all", 4) == epochs(dataset, None, 4) and hits(dataset)["load"] >= 2 * COUNT


def test_sets_hash_alike_in_any_order():
    assert arguments_digest({8, 0}) == arguments_digest({0, 8}) != arguments_digest({0, 16})


def test_the_results_of_replaced_datasets_are_dropped():
    sizes = []
    for fold in range(6):
        epochs(with_load(lambda self, index: np.tile(dear(index), 250), fold=f"fold {fold}"), "all", 1)
        sizes.append(store().used)
        gc.collect()
    assert sizes[-1] < 3.5 * sizes[0]


def flip(image):
    return image.transpose(0) if random.random() < 0.5 else image


class Flip:
    def __call__(self, image):
        return flip(image)


class Chain:
    def __init__(self, *steps):
        self.steps = steps

    def __call__(self, image):
        for step in self.steps:
            image = step(image)
        return image


class Views(Chain):
    def __call__(self, image):
        return [step(image) for step in self.steps]


def shrink(image):
    return image.resize((24, 24))


def crop(image):
    left = random.randrange(8)
    return image.crop((left, 0, left + 16, 16))


def open_image(path):
    with Image.open(path) as file:
        return file.convert("RGB")


class Photos(Dataset):
    def __init__(self, folder, transform, before=None):
        self.paths, self.transform, self.before = [folder / f"{each}.jpg" for each in range(COUNT)], transform, before
        self.write(range(COUNT), 0)

    def write(self, numbers, seed):
        for number in numbers:
            pixels = np.random.default_rng(number + seed).integers(0, 256, (300, 300, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(self.paths[number])
        settle()

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        image = open_image(self.paths[index])
        if self.before:
            self.before(image, index)
        return self.transform(image), image.size


@pytest.mark.parametrize("workers", [0, 2])
def test_the_fixed_start_of_a_chain_is_kept_in_place_of_the_large_image(tmp_path, workers):
    dataset = Photos(tmp_path, Chain(shrink, crop, np.array))

    def run(scope):
        return epochs(dataset, scope, 5, workers, between=lambda epoch: epoch in (0, 4) and dataset.write([5], epoch))

    assert run("all") == run(None) and hits(dataset)["transform[:1], up to shrink"] >= 2 * COUNT
    assert store().used < COUNT * 300 * 300 * 3 / 3


def draw_on(image, index):
    if random.random() < 0.1:
        ImageDraw.Draw(image).line((0, 0, 300, 300), "red", 99)


@pytest.mark.parametrize(
    "arguments",
    [
        (Chain(shrink, crop), draw_on),
        (Chain(crop, shrink),),
        (Views(shrink, crop),),
        (Chain(crop), lambda image, index: pickle.dumps(image)),
    ],
    ids=["drawn on", "random first", "no chain", "pickled"],
)
def test_images_that_are_changed_or_used_otherwise_stay_right(tmp_path, arguments):
    dataset = Photos(tmp_path, *arguments)
    assert epochs(dataset, "all", 4) == epochs(dataset, None, 4) and hits(dataset)


def test_finding_chains_runs_none_of_the_users_transforms(tmp_path):
    dataset = Photos(tmp_path, Chain(shrink, Flip()))
    assert epochs(dataset, "all") == epochs(dataset, None)


def test_a_function_that_changes_an_image_in_place_always_runs(tmp_path):
    dataset = Photos(tmp_path, Chain(crop), lambda image, index: image.thumbnail((64, 64)))
    assert epochs(dataset, "all", 4) == epochs(dataset, None, 4)


def test_the_opened_image_can_still_be_used_after_its_decoding_was_spared(tmp_path):
    class Twice(Photos):
        def __getitem__(self, index):
            with Image.open(self.paths[index]) as file:
                image = file.convert("RGB")
            file.thumbnail((30, 30))
            return self.transform(image), file.getpixel((3, 3)), type(file).__name__

    dataset = Twice(tmp_path, Chain(shrink, crop))
    assert epochs(dataset, "all", 4) == epochs(dataset, None, 4)
    assert "transform[:1], up to shrink" in hits(dataset)


@pytest.mark.parametrize("version", ["transforms", "transforms.v2"])
def test_torchvisions_chains(tmp_path, version):
    made = pytest.importorskip(f"torchvision.{version}")
    (tmp_path / "class").mkdir()
    Photos(tmp_path / "class", None)
    steps = [made.Resize(40), made.CenterCrop(36), made.RandomCrop(32), made.PILToTensor()]
    dataset = sys.modules["torchvision"].datasets.ImageFolder(tmp_path, made.Compose(steps))
    assert epochs(dataset, "all", 4, 1) == epochs(dataset, None, 4, 1)
    assert hits(dataset)["transform[:2], up to CenterCrop"] >= 2 * COUNT


@pytest.mark.integration
def test_monais_chain(tmp_path):
    nibabel, made = pytest.importorskip("nibabel"), pytest.importorskip("monai.transforms")
    records = [{"image": str(tmp_path / f"{number}.nii.gz")} for number in range(COUNT)]
    for number, record in enumerate(records):
        nibabel.save(nibabel.Nifti1Image(np.random.default_rng(number).random((9, 9, 9)), np.eye(4)), record["image"])
    steps = [made.LoadImaged("image", ensure_channel_first=True), made.ScaleIntensityd("image")]
    chain = made.Compose([*steps, made.RandFlipd("image", 0.1), made.RandSpatialCropd("image", 5)])
    dataset = sys.modules["monai.data"].Dataset(records, chain)
    settle()

    def run(scope):
        chain.set_random_state(0)
        return epochs(dataset, scope, 4, collate_fn=lambda samples: [each["image"].tolist() for each in samples])

    assert run("all") == run(None) and hits(dataset)["transform[:2], up to ScaleIntensityd"] >= 2 * COUNT
