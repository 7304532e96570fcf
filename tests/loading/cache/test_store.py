"""The store: its limit, its sharing, and what a killed process leaves."""

import hashlib
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from hypothesis import given
from hypothesis import strategies as st

from autotune.loading.cache.node import fit_into
from autotune.loading.cache.store import UNPUBLISHED, Store, Tally
from autotune.profiles import limits
from tests.conftest import IMPORTABLE, wait_until

MB, VERSION = 2**20, b"v" * 16


def key(number):
    return hashlib.md5(str(number).encode()).digest()


def put(store, number, content, place=0):
    if entry := store.write(key(number), place, [content[:3], content[3:]], store.room()):
        store.publish(entry, VERSION)
    return entry


def get(store, number, size):
    if not (entry := store.find(key(number))) or entry.version == UNPUBLISHED:
        return None
    store.read_into(memoryview(content := bytearray(size)), entry.offset)
    return bytes(content) if store.is_current(entry) else None


@given(
    st.lists(st.tuples(st.sampled_from(["put", "put", "put", "drop", "shrink"]), st.integers(0, 2**32)), max_size=60)
)
def test_it_gives_the_last_content_or_nothing_and_keeps_its_limit(steps):
    store, model = Store.create(MB), {}
    for step, seed in steps:
        chance = random.Random(seed)
        number = chance.randrange(12)
        if step == "put":
            content = chance.randbytes(chance.choice([5, 700, 5000, 40_000, 300_000]))
            model[number] = content if put(store, number, content, place=number % 3) else None
        elif step == "drop":
            store.drop(places={number % 3})
            model |= {each: None for each in model if each % 3 == number % 3}
        else:
            store.drop(down_to=store.used / 2)
            model = {each: content and get(store, each, len(content)) and content for each, content in model.items()}
        assert store.used <= MB
        assert all(get(store, each, len(content or "")) == content for each, content in model.items())


def test_a_full_store_keeps_what_it_has():
    store = Store.create(4 * MB)
    admitted = [bool(put(store, number, bytes([number]) * 100_000)) for number in range(100)]
    assert 35 <= sum(admitted) <= 41 and admitted == sorted(admitted, reverse=True)
    assert get(store, 0, 100_000) == bytes(100_000)


def test_many_keys_in_few_buckets_are_all_found():
    store = Store.create(8 * MB)
    for number in range(5000):
        put(store, number, b"%8d" % number)
    assert all(get(store, number, 8) == b"%8d" % number for number in range(5000))


def test_a_replaced_entry_frees_its_memory_and_is_no_longer_current():
    store = Store.create(64 * MB)
    first = put(store, 1, bytes(MB))
    for _ in range(20):
        put(store, 1, b"x" * MB)
    assert store.used < 1.1 * MB and not store.is_current(first)


def test_files_that_fit_in_the_page_cache_keep_their_room():
    store = Store.create(50 * MB)
    store.set_available(100 * MB)
    assert [store.room(size * MB) // MB for size in (0, 40, 70, 400)] == [50, 50, 30, 50]


def content_of(number):
    return bytes([number % 251 + 1]) * (200_000 + number)


def write_for_ever(store, seed):
    chance = random.Random(seed)
    while True:
        number = chance.randrange(40)
        put(store, number, content_of(number))
        store.add_to_tally(0, Tally(calls=1))
        if chance.random() < 0.02:
            store.drop(down_to=store.used / 2)


def test_writers_that_are_killed_in_the_middle_spoil_nothing():
    store, context, found = Store.create(64 * MB), multiprocessing.get_context("fork"), 0
    store.place_number(bytes(16), "place")
    for turn in range(12):
        writers = [context.Process(target=write_for_ever, args=(store, 2 * turn + each)) for each in range(2)]
        calls = store.add_to_tally(0, Tally()).calls
        for writer in writers:
            writer.start()
        while store.add_to_tally(0, Tally()).calls < calls + 20:  # reading meanwhile
            assert all(get(store, each, len(content_of(each))) in (None, content_of(each)) for each in range(40))
        for writer in writers:
            writer.kill()
            writer.join()
        kept = [get(store, each, len(content_of(each))) for each in range(40)]
        assert all(content in (None, content_of(each)) for each, content in enumerate(kept))
        found += sum(map(bool, kept))
    assert found > 12 and put(store, 99, b"after") and get(store, 99, 5) == b"after"


def test_a_write_that_is_cut_short_is_never_read_and_is_replaced(monkeypatch):
    store, real = Store.create(8 * MB), os.pwrite

    def dying(descriptor, data, offset):
        if len(data) > 1000:
            real(descriptor, data[:500], offset)
            os.kill(os.getpid(), signal.SIGKILL)
        return real(descriptor, data, offset)

    if not (pid := os.fork()):
        monkeypatch.setattr(os, "pwrite", dying)
        put(store, 1, content_of(1))
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL and get(store, 1, 9) is None
    put(store, 2, content_of(2)), put(store, 1, content_of(1))
    assert [get(store, each, len(content_of(each))) for each in (1, 2)] == [content_of(1), content_of(2)]


def test_a_pickled_store_is_the_same_memory():
    store = Store.create(MB)
    put(pickle.loads(pickle.dumps(store)), 1, b"shared")
    assert get(store, 1, 6) == b"shared"


def test_it_shrinks_when_the_cgroup_runs_short_and_grows_again(tmp_path, monkeypatch):
    files = {
        "proc/self/cgroup": "0::/",
        "proc/self/mountinfo": "1 1 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
        "sys/fs/cgroup/memory.max": 200 * MB,
        "sys/fs/cgroup/memory.current": 0,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    store, memory = Store.create(100 * MB), limits.SystemMemory()

    def others_take(megabytes):
        (tmp_path / "sys/fs/cgroup/memory.current").write_text(str(megabytes * MB + store.used))
        fit_into(store, memory)
        for number in range(120):
            get(store, number, 1) or put(store, number, b"x" * MB)
        return round(store.used / MB, -1)

    assert [others_take(megabytes) for megabytes in (120, 0, 90, 110, 0)] == [50, 100, 80, 60, 100]


SCRIPT = """
import sys, time, numpy as np
from tests.loading.boosts.batches import boosted

class Rows:
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        time.sleep(0.002)
        return np.full(50_000, index)

loader = boosted(Rows(), 2, boosts={"cache": "all"}, collate_fn=list, multiprocessing_context="fork")
for number, batch in enumerate(loader):
    if number == 5:
        print(flush=True)
        time.sleep(100)
"""


def holds_a_store(process):
    try:
        return any("memfd:autotune-cache" in os.readlink(each) for each in Path(f"/proc/{process.pid}/fd").iterdir())
    except OSError:
        return process.is_running() and process.status() != "zombie"


def test_nothing_is_left_after_sigkill():
    options = {"stdout": subprocess.PIPE, "env": os.environ | IMPORTABLE}
    with psutil.Popen([sys.executable, "-c", SCRIPT], **options) as script:
        script.stdout.readline()
        workers = script.children()
        try:
            time.sleep(0.2)
            assert len(workers) == 2 and all(map(holds_a_store, workers))
            script.kill()
            wait_until(lambda: not any(map(holds_a_store, workers)))
        finally:
            for process in (script, *workers):
                if process.is_running():
                    process.kill()
