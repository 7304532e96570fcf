"""`cache: files` on real libraries and files: later epochs come from the store, and the script cannot tell."""

import io
import os
import pickle
import sys
import warnings

import cv2
import numpy as np
import pytest
import torch
from cv2 import imread as read_by_another_name
from PIL import Image, ImageFile, PngImagePlugin

from autotune import AutotuneWarning
from autotune.loading.boosts import set_cache_limit
from autotune.loading.cache import calls
from autotune.loading.cache.store import Store
from tests.loading.boosts.batches import boosted
from tests.loading.cache.conftest import epochs, hits, settle, store, take_long

pytestmark = pytest.mark.usefixtures("eager")
COUNT = 8


def pixels(seed, side=48):
    return np.random.default_rng(seed).integers(0, 256, (side, side + 8, 3), dtype=np.uint8)


class Reading:
    def __init__(self, folder, suffix, write, read):
        self.paths, self.read = [str(folder / f"{number}{suffix}") for number in range(COUNT)], read
        for number, path in enumerate(self.paths):
            write(path, pixels(number))
        settle()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index])


def saving(mode="RGB", **options):
    return lambda path, array: Image.fromarray(array).convert(mode).save(path, **options)


def all_of(image):
    """Everything that a script can learn from a loaded image."""
    image.load()
    facts = type(image), image.format, image.mode, image.size, image.info, image.readonly, image.fp, image.tile
    text, palette = getattr(image, "text", None), image.getpalette()
    return repr((facts, text, palette, dict(image.getexif()), image.filename)), image.tobytes(), image.convert("RGBA")


def opened(path):
    with Image.open(path) as image:
        return all_of(image)


def from_open_file(path):
    with open(path, "rb") as file:
        return all_of(Image.open(file)), file.tell()


def from_bytes(path):
    with open(path, "rb") as file:
        return all_of(Image.open(io.BytesIO(file.read())))


def drafted(path):
    with Image.open(path) as image:
        image.draft("L", (12, 12))
        return all_of(image), opened(path)


def with_text_behind_the_pixels(path, array):
    saving()(path, array)
    with open(path, "r+b") as file:
        file.seek(-12, os.SEEK_END)
        PngImagePlugin.putchunk(file, b"tEXt", b"author\0someone")
        PngImagePlugin.putchunk(file, b"IEND", b"")


def painted(path):
    image = Image.open(path)
    before = image.getpixel((0, 0))
    image.load()[0, 0] = 1, 2, 3
    return before, image.copy()


def inverted_in_place(read):
    def inverted(path):
        array = read(path)
        array[...] = 255 - array
        return array

    return inverted


def from_archive(path):
    with np.load(path) as archive:
        return archive["image"], archive["mask"]


def audio(name):
    def write(path, array):
        pytest.importorskip("soundfile").write(path, array.reshape(-1, 2) / 300, 8000)
        pytest.importorskip(name)

    return write


def write_scan(path, array):
    nibabel = pytest.importorskip("nibabel")
    scan = nibabel.Nifti1Image(array / 7, np.eye(4))
    scan.set_data_dtype(np.int16)
    nibabel.save(scan, path)


def read_scan(path):
    scan = sys.modules["nibabel"].load(path)
    return scan.get_fdata(), scan.get_fdata(dtype=np.float32), scan.dataobj[2:9], scan.affine


def for_torchvision(path, array):
    pytest.importorskip("torchvision")
    saving()(path, array)


def vision():
    return sys.modules["torchvision"].io


exif = Image.Exif()
exif[274] = 6
READERS = {
    "JPEG": (".jpg", saving(exif=exif), opened, "Pillow"),
    "CMYK JPEG": (".jpg", saving("CMYK"), opened, "Pillow"),
    "drafted JPEG": (".jpg", saving(), drafted, "Pillow"),
    "JPEG from an open file": (".jpg", saving(), from_open_file, "Pillow"),
    "PNG from bytes": (".png", saving("RGBA"), from_bytes, "Pillow"),
    "PNG with a palette": (".png", saving("P", transparency=3), opened, "Pillow"),
    "PNG of bits": (".png", saving("1"), from_open_file, "Pillow"),
    "PNG of 16 bits": (".png", lambda path, array: cv2.imwrite(path, array[..., 0] * np.uint16(9)), opened, "Pillow"),
    "PNG with late text": (".png", with_text_behind_the_pixels, opened, "Pillow"),
    "painted PNG": (".png", saving(), painted, "Pillow"),
    "compressed TIFF": (".tif", saving(compression="tiff_lzw"), opened, "Pillow"),
    "plain TIFF": (".tif", saving(), from_open_file, "Pillow"),
    "imread": (".png", saving(), lambda path: (cv2.imread(path), cv2.imread(path, flags=0)), "cv2.imread"),
    "imread as an attribute": (".png", saving(), cv2.imread, "cv2.imread"),
    "imread by another name": (
        ".png",
        saving(),
        inverted_in_place(lambda path: read_by_another_name(path)),
        "cv2.imread",
    ),
    "imdecode": (".jpg", saving(), lambda path: cv2.imdecode(np.fromfile(path, np.uint8), 1), "cv2.imdecode"),
    "npy": (
        ".npy",
        lambda path, array: np.save(path, array.T),
        inverted_in_place(lambda path: np.load(path)),
        "numpy.load",
    ),
    "npz": (
        ".npz",
        lambda path, array: np.savez_compressed(path, image=array, mask=array > 9),
        from_archive,
        "numpy.load of an .npz",
    ),
    "torch.load": (
        ".pt",
        lambda path, array: torch.save({"x": torch.tensor(array).T.mT}, path),
        lambda path: torch.load(f=path),
        "torch.load",
    ),
    "soundfile": (
        ".flac",
        audio("soundfile"),
        lambda path: sys.modules["soundfile"].read(path, dtype="float32"),
        "soundfile.read",
    ),
    "librosa": (".flac", audio("librosa"), lambda path: sys.modules["librosa"].load(path, sr=4000), "librosa.load"),
    "torchaudio": (".flac", audio("torchaudio"), lambda path: sys.modules["torchaudio"].load(path), "torchaudio.load"),
    "nibabel": (".nii.gz", write_scan, read_scan, "nibabel"),
    "read_image": (".jpg", for_torchvision, lambda path: vision().read_image(path), "torchvision.io.read_image"),
    "decode_jpeg": (
        ".jpg",
        for_torchvision,
        lambda path: vision().decode_jpeg(vision().read_file(path)),
        "torchvision.io.decode_jpeg",
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_later_epochs_are_hits_with_equal_samples_and_a_rewritten_file_is_read_again(name, tmp_path):
    suffix, write, read, place = READERS[name]
    dataset = Reading(tmp_path, suffix, write, read)

    def rewrite(epoch):
        """Give one file other pixels, and its old time of modification."""
        if epoch in (0, 3):
            before = os.stat(dataset.paths[1])
            write(dataset.paths[1], pixels(1 + 10 * epoch))
            os.utime(dataset.paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
            settle()

    plain = epochs(dataset, None, 4, between=rewrite)
    assert epochs(dataset, "files", 4, workers=len(name) % 3, between=rewrite) == plain
    assert plain[2][0] != plain[3][0] and hits(dataset)[place] >= 2 * COUNT


def frames(path, array):
    Image.fromarray(array).save(path, save_all=True, append_images=[Image.fromarray(255 - array)])


def second_frame(path):
    with Image.open(path) as image:
        first = image.convert("RGB")
        image.seek(1)
        return first, image.convert("RGB")


def into_own_array(path):
    cv2.imread(path, target := np.zeros_like(pixels(0)), cv2.IMREAD_COLOR)
    return target


LEFT_ALONE = {
    "animated PNG": (".png", frames, second_frame),
    "TIFF of two pages": (".tif", frames, second_frame),
    "turned TIFF": (".tif", saving(exif=exif), opened),
    "mapped TIFF": (".tif", saving("L"), opened),
    "GIF": (".gif", frames, second_frame),
    "mapped npy": (".npy", np.save, lambda path: (type(array := np.load(path, mmap_mode="r")), np.array(array))),
    "mapped tensors": (
        ".pt",
        lambda path, array: torch.save(torch.tensor(array), path),
        lambda path: torch.load(path, mmap=True),
    ),
    "into an array": (".png", saving(), into_own_array),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_lazy_and_unusual_reads_are_left_alone(name, tmp_path):
    dataset = Reading(tmp_path, *LEFT_ALONE[name])
    assert epochs(dataset, "files") == epochs(dataset, None) and not hits(dataset)


def test_a_truncated_image_fails_in_every_epoch_unless_that_is_allowed(tmp_path, monkeypatch):
    def write(path, array):
        saving()(path, array)
        os.truncate(path, os.path.getsize(path) * 2 // 3)

    def read(path):
        try:
            return opened(path)
        except OSError as error:
            return str(error)

    dataset = Reading(tmp_path, ".jpg", write, read)

    def allow(epoch):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", epoch in (1, 2))

    assert epochs(dataset, "files", 4, between=allow) == epochs(dataset, None, 4, between=allow)
    assert hits(dataset) == {"Pillow": COUNT}


def test_a_file_that_is_rewritten_for_each_read_is_never_served_old(tmp_path):
    def read(path):
        np.save(tmp_path / "scratch.npy", np.load(path))
        return np.load(tmp_path / "scratch.npy")

    dataset = Reading(tmp_path, ".npy", np.save, read)
    assert epochs(dataset, "files") == epochs(dataset, None)


def test_a_file_that_the_script_writes_through_a_mapping_is_read_again(tmp_path):
    dataset = Reading(tmp_path, ".npy", np.save, np.load)
    mapped = np.load(dataset.paths[0], mmap_mode="r+")

    def write(epoch):
        mapped[...] = epoch
        settle()

    assert epochs(dataset, "files", 3, 1, write) == epochs(dataset, None, 3, 1, write)
    assert hits(dataset) == {"numpy.load": 2 * (COUNT - 1)}


def test_the_script_meets_no_wrapper_and_no_library_is_imported(tmp_path):
    dataset, load, modules = Reading(tmp_path, ".png", saving(), cv2.imread), np.load, set(sys.modules)
    for _ in boosted(dataset, 0, boosts={"cache": "all"}):
        assert np.load is load and pickle.loads(pickle.dumps(dataset)).read is read_by_another_name
        assert "write" not in vars(sys.stdout)
    assert not {name.partition(".")[0] for name in set(sys.modules) - modules} & {"librosa", "nibabel", "soundfile"}


def test_a_function_that_the_script_has_put_in_a_readers_place_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(cv2, "imread", lambda path: np.random.rand(3))
    dataset = Reading(tmp_path, ".png", saving(), lambda path: cv2.imread(path))
    assert epochs(dataset, "files") == epochs(dataset, None)


def test_spawned_workers_share_the_store_and_import_pillows_formats_late(tmp_path):
    dataset = Reading(tmp_path, ".png", lambda path, _: saving()(path, pixels(len(path), 700)), size_of)
    loader = boosted(dataset, 1, boosts={"cache": "files"}, multiprocessing_context="forkserver")
    assert [[sizes.tolist() for sizes in loader] for _ in range(3)] == [[[708, 708]] * 4] * 3
    assert hits(dataset)["Pillow"] >= COUNT


def size_of(path):
    return Image.open(path).convert("RGB").width


def test_what_does_not_fit_is_cached_in_part(tmp_path):
    set_cache_limit(limit := 4.5 * 400 * 408 * 3)
    dataset = Reading(tmp_path, ".npy", lambda path, _: np.save(path, pixels(len(path), 400)), np.load)
    assert epochs(dataset, "files", shuffle=True) == epochs(dataset, None, shuffle=True)
    assert hits(dataset) == {"numpy.load": 2 * 4} and store().used <= limit


def test_storing_takes_little_of_an_epoch_until_a_sample_comes_again(tmp_path, monkeypatch):
    write = Store.write
    monkeypatch.setattr(calls, "FIRST_EPOCH_COST", 0.0)
    monkeypatch.setattr(calls, "_FREE_SECONDS", 0.005)
    monkeypatch.setattr(Store, "write", lambda *arguments: (take_long(), write(*arguments))[1])
    epochs(dataset := Reading(tmp_path, ".png", saving(), opened), "files")
    assert hits(dataset) == {"Pillow": 1 + COUNT}


def test_a_run_that_repeats_nothing_soon_looks_up_few_calls_and_still_notices_a_repeat(tmp_path, monkeypatch):
    set_cache_limit(2**17)
    paths, lookups, find = [str(tmp_path / f"{number}.npy") for number in range(400)], [], Store.find
    for path in paths:
        np.save(path, pixels(0))
    (dataset := Reading(tmp_path, ".npy", np.save, np.load)).paths = paths
    monkeypatch.setattr(Store, "find", lambda *arguments: (lookups.append(1), find(*arguments))[1])
    epochs(dataset, "files", 1)
    assert len(lookups) < 150
    epochs(dataset, "files", 2)
    assert hits(dataset)["numpy.load"] > 10


def test_a_reader_that_is_as_quick_as_a_hit_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "_HIT_SECONDS", 60.0)
    dataset = Reading(tmp_path, ".npy", np.save, np.load)
    epochs(dataset, "files", 4)
    assert not hits(dataset) and store().used < 2**16


def test_a_failing_store_costs_only_the_cache(tmp_path, monkeypatch):
    dataset = Reading(tmp_path, ".png", saving(), opened)
    epochs(dataset, "files", 1)
    monkeypatch.setattr(Store, "read_into", lambda *arguments: os.read(-1, 1))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert epochs(dataset, "files") == epochs(dataset, None)
    assert [each.category for each in said] == [AutotuneWarning]
