"""A batch is the loop's for as long as it likes, and a buffer outlives nothing."""

import gc
import io
import itertools
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from autotune.loading.boosts import buffers
from autotune.loading.boosts.buffers import _LOST, Buffer, BufferReceiver
from autotune.loading.torch_internals import forget_freed_storages, ignore_worker_deaths
from tests.conftest import ROOT, linux_only
from tests.guard.layers import needs
from tests.loading.boosts.batches import LARGE, Growing, Images, boosted
from tests.safety.test_same_data import few_descriptors

pytestmark = linux_only


def mapped(process="self"):
    """The buffers that a process has mapped."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:autotune" in line}


@pytest.fixture(autouse=True)
def nothing_left_over():
    gc.collect()
    before, files = mapped(), set(os.listdir("/dev/shm"))
    yield
    gc.collect()
    forget_freed_storages()
    assert mapped() <= before
    assert not [name for name in set(os.listdir("/dev/shm")) - files if f"_{os.getpid()}_" in name]


def is_intact(images, labels):
    return bool((images == labels[:, None]).all())


def test_buffers_are_used_again():
    used = set()
    for batch in boosted(Images(120)):
        used |= mapped()
        assert is_intact(*batch)
    assert 1 < len(used) <= 5


@pytest.mark.parametrize(
    "keep", [lambda each: each, lambda each: each[1:, 5:], torch.Tensor.numpy, torch.Tensor.detach]
)
def test_what_the_loop_keeps_in_any_form_is_never_overwritten(keep):
    loader = boosted(Images(), 2, persistent_workers=True)
    kept = [keep(images.add_(0.5)) for _ in range(2) for images, _ in loader]
    assert [float(each[-1, -1]) for each in kept] == 2 * [index + 0.5 for index in range(1, 40, 2)]


def test_a_kept_label_holds_no_buffer_and_no_descriptor_and_saves_alone():
    descriptors = psutil.Process().num_fds()
    kept = [labels for _, labels in boosted(Images(200))]
    assert not mapped() and psutil.Process().num_fds() < descriptors + 10
    torch.save(kept[0], file := io.BytesIO())
    assert file.tell() < 3000 and torch.cat(kept).tolist() == list(range(200))


def test_a_kept_image_holds_only_its_own_buffer():
    for number, batch in enumerate(boosted(Images(), 2)):
        kept = batch if number == 3 else kept if number else None  # noqa: F821
    del batch
    assert len(mapped()) == 1 and is_intact(*kept)


def test_keeping_everything_runs_out_of_neither_descriptors_nor_mappings(monkeypatch):
    monkeypatch.setattr(buffers, "_MAX_MAPPED", 10)
    with few_descriptors(60):
        kept = list(boosted(Images(400, LARGE // 2)))
    assert all(is_intact(*batch) for batch in kept) and len(kept) == 200 and len(mapped()) <= 10


def test_a_pool_does_not_grow_with_every_new_size():
    batches = iter(boosted(Growing(30), size=1))
    last = [images.nbytes for images, _ in itertools.islice(batches, 29)][-1]
    files = Path(f"/proc/{batches._workers[0].pid}/fd").iterdir()
    assert last < sum(file.stat().st_size for file in files if "memfd:autotune " in os.readlink(file)) < 8 * last


def _check_later(batch, go, intact):
    go.wait()
    intact.value = is_intact(*batch)


def test_a_forked_process_keeps_a_batch_that_the_loop_has_dropped():
    batches, context = iter(boosted(Images())), multiprocessing.get_context("fork")
    go, intact = context.Event(), context.Value("b", 0)
    torch.set_num_threads(1)  # more would hang in the child
    child = context.Process(target=_check_later, args=(next(batches), go, intact))
    child.start()  # which also drops its arguments here
    assert all(is_intact(*batch) for batch in batches)
    go.set()
    child.join()
    assert intact.value


@pytest.mark.parametrize("persistent", [False, True])
def test_abandoned_epochs_and_two_loaders_at_once(persistent):
    one, other = (boosted(Images(), 2, shuffle=True, persistent_workers=persistent) for _ in range(2))
    for _ in range(6):
        for pair in itertools.islice(zip(one, other, strict=True), 3):
            assert all(is_intact(*batch) for batch in pair)
    assert len(mapped()) <= 2 * 2 * 5


def test_a_killed_worker_is_reported_as_ever_and_its_batches_stay_good():
    kept = []
    with pytest.raises((RuntimeError, FileNotFoundError), match="DataLoader worker"):
        batches = iter(boosted(Images(kills=20)))
        try:
            kept.extend(batches)
        finally:  # or a late signal of its death would raise in the middle of pytest
            ignore_worker_deaths(batches)
    assert len(kept) > 5 and all(is_intact(*batch) for batch in kept)
    kept.clear()


def test_a_batch_whose_worker_has_ended_names_that_cause():
    buffer = Buffer(8)
    buffer.use(8)
    handle = buffer.lend()
    with subprocess.Popen(["true"]) as ended:
        pass
    for stale in (handle._replace(path=f"/proc/{ended.pid}/fd/0"), handle._replace(inode=handle.inode + 1)):
        with pytest.raises(FileNotFoundError, match="A DataLoader worker ended"):
            BufferReceiver().take(stale)


BOOSTED_WITH_FULL_PIPES = """
import time; from tests.loading.boosts.batches import *
batches = iter(boosted(Images(200, 3000), 2, prefetch_factor=8, multiprocessing_context='fork'))
next(batches); time.sleep(0.5); print(*(each.pid for each in batches._workers), flush=True); time.sleep(60)
"""
ADDED_AND_STILL_STARTING = """
import multiprocessing; from tests.live_run.loaders import *
multiprocessing.set_start_method('fork')
def start_slowly(worker):
    print(os.getpid(), flush=True); time.sleep(60)
steered = ByHand(DataLoader(Numbered(), worker_init_fn=start_slowly))
steered.want(num_workers=1); list(steered)
"""


@pytest.mark.parametrize("program", [BOOSTED_WITH_FULL_PIPES, ADDED_AND_STILL_STARTING], ids=["boosted", "added"])
def test_workers_end_with_a_killed_training_process(program):
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stdout=subprocess.PIPE) as training:
        workers = [psutil.Process(int(pid)) for pid in training.stdout.readline().split()]
        training.kill()
    left = [each for each in psutil.wait_procs(workers, 8)[1] if each.status() != psutil.STATUS_ZOMBIE]
    for each in left:
        each.kill()
    assert workers and not left


def test_the_pinning_thread_gets_whole_batches_and_frees_their_buffers(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    for name, answer in (("is_available", True), ("current_device", 0), ("set_device", None)):  # which torch 2.6 asks
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: -tensor)
    kept, used = [], set()
    for batch in boosted(Images(), pin_memory=True):
        kept.append(batch)
        used |= mapped()
    assert all(is_intact(*batch) for batch in kept) and kept[-1][1].tolist() == [-38, -39] and len(used) <= 5


@pytest.mark.parametrize("width", [50, LARGE])
def test_a_batch_can_be_sent_on_and_an_earlier_view_of_it_stays_good(width):
    kept, queue = [], multiprocessing.SimpleQueue()
    for images, labels in boosted(Images(width=width)):
        kept.append(images.numpy())
        queue.put((images, labels))
        assert is_intact(*queue.get())
    assert [each[1, -1] for each in kept] == list(range(1, 40, 2))


def test_the_buffers_of_batches_that_were_sent_on_are_used_again():
    used, queue = set(), multiprocessing.SimpleQueue()
    for batch in boosted(Images(120)):
        queue.put(batch)
        assert is_intact(*queue.get())
        used |= mapped()
    assert len(used) <= 20


def test_a_batch_that_arrives_during_a_fork_is_never_used_again():
    borrower, buffer = BufferReceiver(), Buffer(8)
    buffer.use(8)
    borrower._note_fork()
    borrower.take(buffer.lend())
    assert buffer.state == _LOST


def test_a_pool_shrinks_again_after_the_loop_has_kept_an_epoch():
    loader = boosted(Images(100), persistent_workers=True)
    list(loader)
    assert all(is_intact(*batch) for batch in loader)
    files = Path(f"/proc/{loader._iterator._workers[0].pid}/fd").iterdir()
    assert sum("memfd:autotune " in os.readlink(file) for file in files) <= 6


@needs("namespaces")
def test_batches_larger_than_a_small_dev_shm_arrive_and_last_to_the_exit():
    program = (
        "import atexit; atexit.register(lambda: print(int(batch[0].sum() / 2**23)));"
        "from tests.loading.boosts.batches import *\n"
        "for batch in boosted(Images(12, 2**23), 2, 3, multiprocessing_context='fork'): pass"
    )
    script = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    command = ["unshare", "-Urm", "sh", "-c", script, "sh", sys.executable, "-c", program]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "30\n"
