"""Real libraries keep harmless state. Their loaders must get workers, and give the right samples with them."""

import functools
import http.server
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import autotune
from autotune.safety import audit
from tests.conftest import linux_only
from tests.training.test_evidence import most_workers

pytestmark = [linux_only, pytest.mark.integration, pytest.mark.usefixtures("runs", "without_trials")]
COUNT = 48


def picture(index):
    return np.random.default_rng(index).integers(0, 256, (240, 240, 3), dtype=np.uint8)


class Loading(Dataset):
    """A sample is what `load` gives for its index, and the index."""

    def __init__(self, load=None, source=None):
        self.load, self.source, self.handle = load, source, None

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.load(self, index), index


def torchvision_folder(version, trains, folder):
    torchvision = pytest.importorskip("torchvision")
    transforms = pytest.importorskip(version)
    for index in range(COUNT):
        (folder / f"{index:02}").mkdir()
        Image.fromarray(picture(index)).save(folder / f"{index:02}/image.jpg")
    steps = [transforms.Resize(230), transforms.CenterCrop(224), transforms.ToTensor()]
    if trains:
        steps = [transforms.RandomResizedCrop(224), transforms.RandAugment(), transforms.ToTensor()]
        steps += [transforms.ColorJitter(0.4, 0.4, 0.4), transforms.RandomErasing()]
    return torchvision.datasets.ImageFolder(folder, transforms.Compose(steps))


def albumentations(trains, folder):
    library = pytest.importorskip("albumentations")
    steps = [library.RandomCrop(64, 64), library.HorizontalFlip(), library.GaussNoise()]
    steps = [*(steps if trains else [library.Resize(64, 64)]), library.Normalize(), library.ToTensorV2()]
    return Loading(lambda data, index: data.source(image=picture(index))["image"], library.Compose(steps))


def monai(trains, folder):
    library = pytest.importorskip("monai")
    steps = [library.transforms.NormalizeIntensityd(0)]
    if trains:
        steps += [library.transforms.RandFlipd(0, prob=0.5), library.transforms.RandGaussianNoised(0, prob=0.9)]
    rows = [{0: picture(index).astype(np.float32).transpose(2, 0, 1), 1: index} for index in range(COUNT)]
    return library.data.Dataset(rows, library.transforms.Compose(steps))


def hugging_face(trains, folder):
    datasets, tokenizers = pytest.importorskip("datasets"), pytest.importorskip("tokenizers")
    texts = [f"word{index} and word{index % 5}" for index in range(COUNT)]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train_from_iterator(texts, tokenizers.trainers.WordLevelTrainer(special_tokens=["?"], show_progress=False))
    tokenizer = pytest.importorskip("transformers").PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    datasets.Dataset.from_dict({"text": texts, "index": range(COUNT)}).save_to_disk(folder / "rows")

    def encode(rows):
        return {
            0: tokenizer(rows["text"], padding="max_length", max_length=8, return_tensors="pt").input_ids,
            1: rows["index"],
        }

    return datasets.load_from_disk(folder / "rows").with_transform(encode)


def hdf5(trains, folder):
    h5py = pytest.importorskip("h5py")
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("rows", data=np.stack([picture(index)[:9] for index in range(COUNT)]), compression="gzip")

    def load(data, index):
        if data.handle is None:
            data.handle = h5py.File(folder / "rows.h5")
        return data.handle["rows"][index]

    return Loading(load)


def lmdb(trains, folder):
    library = pytest.importorskip("lmdb")
    with library.open(str(folder / "rows")) as store, store.begin(write=True) as writing:
        for index in range(COUNT):
            writing.put(b"%d" % index, picture(index)[:2].tobytes())

    def load(data, index):
        if data.handle is None:
            data.handle = library.open(str(folder / "rows"), readonly=True, lock=False)
        with data.handle.begin() as reading:
            return np.frombuffer(reading.get(b"%d" % index), np.uint8).copy()

    return Loading(load)


class Objects(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # so that connections are kept
    disable_nagle_algorithm = True

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "9")
        self.end_headers()
        self.wfile.write(b"%9d" % int(self.path.rpartition("/")[2]))

    def log_message(self, *arguments):
        pass


@functools.cache
def _store():
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Objects)
    server.handle_error = lambda *arguments: None  # a worker that ends resets its connection
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def requests_session(trains, folder):
    session, address = pytest.importorskip("requests").Session(), _store()
    session.trust_env = False
    session.get(f"{address}/0")  # as listing the objects does, this leaves a connection open
    return Loading(lambda data, index: int(data.source.get(f"{address}/{index}").content), session)


def boto3_client(trains, folder):
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "us-east-1"}
    client = pytest.importorskip("boto3").client("s3", endpoint_url=_store(), **keys)
    return Loading(lambda data, index: int(data.source.get_object(Bucket="b", Key=str(index))["Body"].read()), client)


AUGMENTING = {
    "torchvision": functools.partial(torchvision_folder, "torchvision.transforms"),
    "torchvision v2": functools.partial(torchvision_folder, "torchvision.transforms.v2"),
    "albumentations": albumentations,
    "monai": monai,
}
READING = {each.__name__: each for each in (hugging_face, hdf5, lmdb, requests_session, boto3_client)}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("name", "trains"), [*((name, True) for name in AUGMENTING), *((name, False) for name in AUGMENTING | READING)]
)
def test_its_loader_gets_workers_and_passes_the_audits(project, runs, monkeypatch, name, trains, workers):
    monkeypatch.setattr(audit, "_FIRST_AUDIT_SECONDS", 0.0)
    monkeypatch.setattr(audit, "_AUDIT_PAUSE", 0.0)
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    dataset = (AUGMENTING | READING)[name](trains, project.folder)
    loader = autotune.live(DataLoader(dataset, 4, num_workers=workers))
    with torch.set_grad_enabled(trains):
        next(iter(loader))
        live = runs[0].loaders[0]
        live.start_with(autotune.Settings(3, 4, 2, intra_op_threads=live.baseline.intra_op_threads), "the test")
        batches, most = most_workers(loader)
        for _ in range(50):
            if live.feed.auditor.count or live.reasons:
                break
            list(loader)
    assert (most, live.reasons) == (3, []) and live.feed.auditor.count
    assert torch.cat([batch[1] for batch in batches]).tolist() == list(range(COUNT))
    if not trains:
        for ours, plain in zip(batches, DataLoader(dataset, 4), strict=True):
            torch.testing.assert_close(torch.as_tensor(ours[0]), torch.as_tensor(plain[0]))
