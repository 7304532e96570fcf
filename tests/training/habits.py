"""Training scripts that are put together from habits, and how their runs under autotune must compare with plain ones.

`python -m tests.training.habits FIRST LAST` runs the scripts with these seeds.
"""

import collections
import contextlib
import json
import multiprocessing
import os
import pickle
import random
import runpy
import signal
import sys
import tempfile
import textwrap
import traceback
import warnings
from pathlib import Path

import pytest

import autotune
from autotune.config.knobs import EXACT_BOOSTS
from autotune.config.settings import with_knobs
from autotune.live_run import run as live_run
from autotune.live_run.cache_control import CacheControl
from autotune.live_run.live_loader import LiveLoader
from autotune.live_run.tuner import LiveTuner
from tests.loading.cache.conftest import hits, make_eager, take_long

# Each habit is lines for some of the template's places. `needs` says which other habits it can go with.
TEMPLATE = """
import itertools, os, random, signal, subprocess, time
import numpy as np, torch
from torch.utils.data import *

random.seed(0); np.random.seed(0); torch.manual_seed(0)
N, SIZE = {length}, {size}
scripts_rng, scripts_generator = np.random.default_rng(1), torch.Generator().manual_seed(2)
arguments, seen, after = dict(batch_size=SIZE), [], []
np.arange(10 * N).tofile("rows.bin"); np.save("labels.npy", np.zeros(N))
{top}

class Samples:
    def __init__(self):
        self.level, self.rows = 0, [dict(label=0) for _ in range(N + 60)]
        {init}

    def read(self, index):
        take_long()
        row = np.array([index + 1000 * self.level + self.rows[index % N]["label"], 0.0])
        {read}
        return row

    def sample(self, index):
        row = self.read(index)
        {use}
        value, noise = int(row[0]), float(row[1])
        {sample}
        return torch.tensor([index, value]), torch.tensor(noise, dtype=torch.float64)

class Data(Samples, {base}):
    {methods}

class Collate:
    def __init__(self):
        self.calls, self.rng, self.buffer = 0, random.Random(3), torch.zeros(SIZE + 99, 2, dtype=torch.int64)

    def __call__(self, samples):
        fixed, noise = default_collate(samples)
        {collate}
        return fixed, noise

data, collate = Data(), Collate()
{build}

def build():
    return wrap(DataLoader(data, collate_fn=collate, **arguments))

def note(batch):
    seen[-1].append((batch[0].tolist(), dict(vars(batch[0])), batch[1].tolist()))

loader, kept = build(), []
for epoch in range(3):
    {epoch}
    seen.append([])
    batches = iter(loader)
    for step in itertools.count():
        tick()
        try:
            batch = next(batches)
        except StopIteration:
            break
        except FileNotFoundError as error:
            seen[-1].append((["error", error.filename], dict(), []))
            continue
        {step}
        note(batch)
        after.append((random.random(), np.random.rand(), float(torch.rand(())), scripts_rng.random()))
        after.append(float(torch.rand((), generator=scripts_generator)))
        {leave}
    del batches
state = [[each[0].tolist() for each in kept]]
{end}
"""
MAP = """
def __len__(self):
    return N

def __getitem__(self, index):
    return self.sample(index)
"""
STREAM = """
def __iter__(self):
    info = get_worker_info()
    indices = list(range(info.id, N, info.num_workers) if info else range(N))
    {}
"""


FILES = "for number in range(5): np.save(f'{number}.npy', [number])\ntime.sleep(0.06)"


def habit(needs=lambda script: True, draws=None, **places):
    return {"needs": needs, "draws": draws, "places": places}


def no_workers(script):
    return not script["workers"]


def workers(script):
    return script["workers"] > 0


def one_reader(script):
    return script["workers"] < 2


def is_map(script):
    return script["source"] == "map"


def stream(lines, *needs, **options):
    methods = STREAM.format(textwrap.indent(textwrap.dedent(lines), "    ").strip())
    return habit(*needs, base="IterableDataset", methods=methods, **options)


def sampler(lines, argument="batch_sampler", **places):
    body = textwrap.indent(textwrap.dedent(lines).strip(), " " * 8)
    top = "class Order:\n    epoch = position = 0\n    rng, source = random.Random(4), itertools.count()\n"
    top += f"    def __len__(self):\n        return N // SIZE\n    def __iter__(self):\n{body}"
    return habit(
        is_map, top=top, build=f"order = Order(); arguments = dict(arguments, batch_size=1, {argument}=order)", **places
    )


HABITS = {
    "source": {
        "map": habit(base="Dataset", methods=MAP),
        "shards": stream("yield from map(self.sample, indices)"),
        "packer": stream("""
            left = []
            for index in indices:
                left += [index] * (1 + index % 3)
                while len(left) > 1:
                    yield self.sample(left.pop(0) + left.pop(0))
        """),
        "shuffled stream": stream("return map(self.sample, random.sample(indices, len(indices)))"),
        "counts its epochs first": stream("self.level += 1\nreturn map(self.sample, indices)"),
        "counts its epochs last": stream("yield from map(self.sample, indices)\nself.level += 1"),
        "pipe": stream(
            "for _ in indices:\n    yield self.sample(int(self.source.stdout.read(4)))",
            no_workers,
            init="self.source = subprocess.Popen(['seq', '100', '999'], stdout=subprocess.PIPE, bufsize=0)",
        ),
        "spool": stream(
            """
            for name in sorted(os.listdir("spool"))[:N]:
                os.remove(f"spool/{name}")
                yield self.sample(int(name))
            """,
            no_workers,
            top="os.mkdir('spool')\nfor number in range(100, 100 + 4 * N): open(f'spool/{number}', 'w').close()",
            end="state.append(len(os.listdir('spool')))",
        ),
    },
    "state": {
        "none": habit(),
        "memo": habit(init="self.memo = {}", sample="value += self.memo.setdefault(index, index * 2)"),
        "last parameters": habit(sample="self.last = index"),
        "late handle": habit(
            init="self.file = None",
            sample="""
                self.file = self.file or open("rows.bin", "rb", buffering=0)
                self.file.seek(8 * index)
                value += int.from_bytes(self.file.read(8), "little")
            """,
        ),
        "early handle": habit(
            one_reader,
            init="self.file = open('rows.bin', 'rb', buffering=0)",
            sample="value += int.from_bytes(os.pread(self.file.fileno(), 8, 8 * index), 'little')",
        ),
        "counter": habit(init="self.reads = 0", sample="self.reads += 1; value += self.reads"),
        "table": habit(init="self.ids = {}", sample="value += self.ids.setdefault(index // 2, len(self.ids))"),
        "notes": habit(
            init="self.broken = []",
            sample="self.broken += [index] * (index % 17 == 16)",
            end="state.append(data.broken)",
        ),
        "notes in a global": habit(
            top="notes = set()", sample="notes.update([index] * (index % 17 == 16))", end="state.append(sorted(notes))"
        ),
        "late order": habit(
            init="self.order, self.order_rng = None, np.random.default_rng(0)",
            sample="""
                self.order = self.order_rng.permutation(N) if self.order is None else self.order
                value += int(self.order[index % N])
            """,
        ),
        "shard for each worker": habit(
            workers,
            top="""
                def start(number):
                    get_worker_info().dataset.mine = itertools.count(number, get_worker_info().num_workers)
            """,
            build="arguments['worker_init_fn'] = start",
            sample="value += next(self.mine)",
        ),
        "log": habit(
            no_workers,
            sample="open('log', 'a', buffering=1).write(f'{index}\\n')",
            end="state.append(open('log').read())",
        ),
        "rare log": habit(
            no_workers,
            top="open('log', 'w').close()",
            sample="index == N - 2 and open('log', 'a', buffering=1).write(f'{index}\\n')",
            end="state.append(open('log').read())",
        ),
        "missing files": habit(is_map, sample="index % 19 == 18 and open(f'missing-{index}')"),
    },
    "reading": {
        "none": habit(),
        "a file": habit(top=FILES, read="row[0] += np.load(f'{index % 5}.npy')[0]"),
        "a file that is rewritten": habit(
            lambda script: not script["persistent"] and not script["loop"].startswith(("peeks", "leaves")),
            top=FILES,
            read="row[0] += np.load(f'{index % 5}.npy')[0]",
            epoch="epoch == 2 and np.save('3.npy', [77]); time.sleep(0.06)",
        ),
        "a file that is changed in place": habit(
            top=FILES, use="kept_row = np.load(f'{index % 5}.npy'); kept_row += 5; row[0] += kept_row[0]"
        ),
        "a result that is changed in place": habit(use="row[0] *= 2"),
        "a rare augmentation": habit(draws="python", read="row[1] = random.random() < 0.02"),
        "an augmentation of a few samples": habit(draws="numpy", read="row[1] = index % 13 == 12 and np.random.rand()"),
        "rare state": habit(
            init="self.seen = [0] * 300",
            read="self.seen[index % N] += index % 13 == 12; row[0] += self.seen[index % N]",
        ),
    },
    "collate": {
        "none": habit(),
        "counter": habit(collate="self.calls += 1; fixed = fixed + self.calls"),
        "generator": habit(draws="own", collate="noise = noise + self.rng.random()"),
        "buffer": habit(no_workers, collate="fixed = self.buffer[: len(fixed)].copy_(fixed)"),
        "attribute": habit(collate="fixed.origin = int(fixed[0, 0])"),
        "zero padding": habit(
            collate="""
                padded = fixed.new(fixed._typed_storage()._new_shared(2**16))
                padded[: 1000 * int(fixed[0, 0] % 60)] = 1
                fixed, noise = fixed + padded.sum(), noise + 0 * padded[: len(noise)]
            """
        ),
    },
    "randomness": {
        "none": habit(),
        "python": habit(draws="python", sample="noise = random.random()"),
        "numpy": habit(draws="numpy", sample="noise = np.random.rand()"),
        "torch": habit(draws="torch", sample="noise = float(torch.rand(()))"),
        "rare": habit(draws="python", sample="noise = float(random.random() < 0.1)"),
        "the dataset's": habit(
            draws="own", init="self.rng = np.random.default_rng(5)", sample="noise = self.rng.random()"
        ),
        "the script's": habit(draws="script's", sample="noise = scripts_rng.random()"),
    },
    "order": {
        "in order": habit(),
        "shuffled": habit(is_map, build="arguments['shuffle'] = True"),
        "own generator": habit(
            is_map, build="arguments.update(shuffle=True, generator=torch.Generator().manual_seed(6))"
        ),
        "the loop's generator": habit(is_map, build="arguments.update(shuffle=True, generator=scripts_generator)"),
        "with replacement": habit(
            is_map, build="arguments['sampler'] = RandomSampler(data, True, 70, scripts_generator)"
        ),
        "distributed": habit(
            is_map,
            build="arguments['sampler'] = DistributedSampler(data, 2, 1)",
            epoch="loader.sampler.set_epoch(epoch)",
        ),
        "episodes": sampler("for _ in range(len(self)):\n    yield random.sample(range(N), SIZE)"),
        "own episodes": sampler("for _ in range(len(self)):\n    yield self.rng.sample(range(N), SIZE)"),
        "script's episodes": sampler("for _ in range(len(self)):\n    yield scripts_rng.integers(0, N, SIZE).tolist()"),
        "lasting iterator": sampler("for _ in range(len(self)):\n    yield [next(self.source) % N] * SIZE"),
        "counts its epochs": sampler(
            "for at in range(len(self)):\n    yield [(at + self.epoch) % N] * SIZE\nself.epoch += 1",
            end="state.append(order.epoch)",
        ),
        "saves its position": sampler(
            "for self.position in range(len(self)):\n    yield [self.position] * SIZE",
            step="kept.append([torch.tensor(order.position)])",
        ),
        "growing batches": habit(is_map, step="loader.batch_sampler.batch_size ^= 1"),
    },
    "change": {
        "none": habit(),
        "between epochs": habit(epoch="data.level += 1"),
        "in a long list": habit(epoch="data.rows[1]['label'] = data.rows[N - 2]['label'] = epoch"),
        "a file for the workers": habit(
            lambda script: workers(script) and script["state"] != "shard for each worker",
            top="def start(number):\n    get_worker_info().dataset.labels = np.load('labels.npy')",
            build="arguments['worker_init_fn'] = start",
            sample="value += int(self.labels[0])",
            epoch="np.save('labels.npy', np.full(N, epoch))",
        ),
        "a file for the first sample": habit(
            init="self.labels = None",
            sample="""
                self.labels = np.load("labels.npy") if self.labels is None else self.labels
                value += int(self.labels[0])
            """,
            epoch="np.save('labels.npy', np.full(N, epoch))",
        ),
        "at each step": habit(step="data.level += 1"),
        "at one step": habit(step="data.level += (epoch, step) == (1, 4)"),
        "a global": habit(top="STAGE = 0", sample="value += STAGE", step="STAGE += (epoch, step) == (1, 3)"),
        "shared memory": habit(
            no_workers,
            init="self.stage = torch.tensor(0).share_memory_()",
            sample="value += int(self.stage)",
            step="data.stage += (epoch, step) == (1, 2)",
        ),
    },
    "loop": {
        "plain": habit(),
        "peeks first": habit(
            lambda script: script["state"] != "missing files", epoch="kept.append(next(iter(loader)))"
        ),
        "peeks midway": habit(
            lambda script: script["state"] != "missing files" and not script["persistent"],
            step="step == 3 and kept.append(next(iter(loader)))",
        ),
        "leaves early": habit(leave="if step == 4 + epoch: break"),
        "resumes": habit(
            lambda script: script["state"] != "missing files",
            step="if (epoch, step) == (0, 0): batches = itertools.islice(batches, 3, None)",
        ),
        "rebuilds": habit(epoch="loader = build()"),
        "seeds again": habit(epoch="random.seed(7); np.random.seed(7); torch.manual_seed(7)"),
        "keeps batches": habit(step="kept.append(batch)"),
        "pads in place": habit(no_workers, step="batch[1].resize_(SIZE + 99)[SIZE // 2 :] = 0"),
        "validates": habit(
            lambda script: script["state"] != "missing files" and is_map(script),
            epoch="""
                with torch.no_grad():
                    kept += wrap(DataLoader(TensorDataset(torch.arange(9)), 2))
            """,
        ),
        "handles a signal": habit(
            lambda script: no_workers(script) and script["source"] != "pipe",
            top="""
                os.setpgid(0, 0)
                signal.signal(signal.SIGUSR1, lambda *_: open("saved", "a", buffering=1).write(f"{epoch}\\n"))
            """,
            step="step == 2 and os.killpg(os.getpid(), signal.SIGUSR1)",
            end="state.append(open('saved').read())",
        ),
    },
}
_ORDINARY = 0.45  # the chance that a kind of habit is its first, so that many scripts may get other workers


def choose(seed):
    """The habits of one script, by their kind."""
    chance = random.Random(seed)
    while True:
        script = {
            "workers": chance.choice([0, 0, 1, 2]),
            "length": chance.randint(30, 44),
            "size": chance.choice([2, 3]),
        }
        script["persistent"] = bool(script["workers"]) and chance.random() < 0.3
        for kind, habits in HABITS.items():
            names = list(habits)
            script[kind] = (
                names[0] if chance.random() < _ORDINARY + 0.2 * (kind == "source") else chance.choice(names[1:])
            )
        if all(habits[script[kind]]["needs"](script) for kind, habits in HABITS.items()):
            return script


def source_of(script):
    lines = collections.defaultdict(list)
    lines["build"].append(
        f"arguments.update(num_workers={script['workers']}, persistent_workers={script['persistent']})"
    )
    for kind, habits in HABITS.items():
        for place, text in habits[script[kind]]["places"].items():
            lines[place] += textwrap.dedent(text).strip().splitlines()
    source = TEMPLATE.replace("{length}", str(script["length"])).replace("{size}", str(script["size"]))
    source = source.replace("{base}", *lines["base"])
    filled = []
    for line in source.splitlines():
        indent, place = line[: len(line) - len(line.lstrip())], line.strip()
        filled += [indent + each for each in lines[place[1:-1]]] if place.startswith("{") else [line]
    return "\n".join(filled) + "\n"


class Meddler:
    """Takes the tuner's place, and asks for other settings and for audits at random batches."""

    def __init__(self, seed):
        self.chance, self.loaders, self.changes = random.Random(seed), [], collections.Counter()
        real = LiveLoader.__init__
        LiveLoader.__init__ = lambda loader, *arguments: (real(loader, *arguments), self.loaders.append(loader))[0]
        LiveTuner.see = CacheControl.see = lambda *arguments, **options: None

    def tick(self):
        for loader in self.loaders[:1]:
            if self.chance.random() < 0.15:
                loader.feed.auditor.hurry()
            if self.chance.random() < 0.2 and loader.has_own_iterator:
                loader.feed.on_batch = lambda loader=loader: self.change(loader)
            elif self.chance.random() < 0.2 and not loader.has_own_iterator:
                self.change(loader)

    def change(self, loader):
        loader.feed.on_batch, chance = None, self.chance
        loader.take_failures()
        knobs = {"num_workers": chance.randint(1, 3), "prefetch_factor": chance.randint(1, 3)}
        knobs |= {"persistent_workers": chance.random() < 0.5} | (EXACT_BOOSTS if chance.random() < 0.5 else {})
        if chance.random() < 0.1:
            loader.feed.keep_on(())
        wanted = loader.baseline if chance.random() < 0.15 else with_knobs(loader.baseline, **knobs)
        if settings := loader.permits.permit(wanted, loader.feed.wanted):
            loader.tuner.start_over(settings)
            loader._apply(settings)
            self.changes["boosts" if loader.feed.is_own(settings) else "workers"] += 1


def _play(path, mode, seed):
    """Run a script in this process, which is used for nothing else afterwards."""
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", autotune.AutotuneWarning)
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.current_process().daemon = False
    live_run.LiveRun.say = lambda self, line: said.append(line)
    live_run._runs.clear()
    said, meddler = [], Meddler(seed)

    def wrap(loader):
        scope = "all" if seed % 3 else "files"
        return loader if mode == "plain" else autotune.live(loader, exact=mode == "exact", cache=scope)

    make_eager(pytest.MonkeyPatch())
    real_bind = CacheControl.bind
    CacheControl.bind = lambda control, loader: (real_bind(control, loader), control.fill())
    found = runpy.run_path(str(path), {"wrap": wrap, "tick": meddler.tick, "take_long": take_long}, "__main__")
    meddler.changes["hits"] = sum(hits(found["data"]).values()) if mode != "plain" else 0
    said += [reason for loader in meddler.loaders for reason in loader.reasons]
    return {name: found[name] for name in ("seen", "after", "state")} | {"changes": meddler.changes, "said": said}


def play(source, mode, seed):
    """Run a script in a process and a folder of its own, and return all that its loop saw."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "train.py")).write_text(source)
        if not (pid := os.fork()):
            try:
                os.chdir(folder)
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(100)
                result = _play(path, mode, seed)
            except BaseException:
                result = {"error": traceback.format_exc()}
            with contextlib.suppress(BaseException):
                Path(folder, "result").write_bytes(pickle.dumps(result))
                multiprocessing.util._exit_function()
            os._exit(0)
        os.waitpid(pid, 0)
        result = Path(folder, "result")
        return pickle.loads(result.read_bytes()) if result.exists() else {"error": "it hung or was killed"}


def _shares_its_draws_with_the_order(script, draws):
    """Whether loading, in the training process, moves on a generator that later epochs' order is drawn from."""
    return not script["workers"] and "torch" in draws and script["order"] == "shuffled"


def faults(seed):
    """What is wrong with the runs of one script, and how many changes they went through."""
    source = source_of(script := choose(seed))
    plain, exact, live = (play(source, mode, seed) for mode in ("plain", "exact", "live"))
    found = [
        f"{mode} failed: {run['error']}"
        for mode, run in zip(("plain", "exact", "live"), (plain, exact, live), strict=True)
        if "error" in run
    ]
    if found:
        return found, collections.Counter()
    found += [f"exact differs in {part}" for part in ("seen", "after", "state") if exact[part] != plain[part]]
    draws = {habits[script[kind]]["draws"] for kind, habits in HABITS.items()} - {None}
    epochs = 1 if _shares_its_draws_with_the_order(script, draws) else 3

    def samples(run):
        return [[batch if not draws else batch[:2] for batch in epoch] for epoch in run["seen"][:epochs]]

    if samples(live) != samples(plain) and not (epochs == 1 and script["loop"].startswith("peeks")):
        found.append("live gives other samples")
    if epochs == 3 and live["state"] != plain["state"]:
        found.append("live leaves another state")
    if (script["workers"] or draws <= {"own"}) and live["after"] != plain["after"]:
        found.append("live changes the loop's random numbers")
    if list(map(len, live["seen"])) != list(map(len, plain["seen"])):
        found.append("live has other epochs")
    changes = collections.Counter({"live scripts with other workers": bool(live["changes"]["workers"])})
    changes.update({"changes of workers": live["changes"]["workers"], "exact changes": exact["changes"]["boosts"]})
    changes["scripts with hits of the cache"] = bool(exact["changes"]["hits"] + live["changes"]["hits"])
    return [f"{fault}: {script} {live['said']}" for fault in found], changes


if __name__ == "__main__":
    total = collections.Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        wrong, changes = faults(seed)
        total.update(changes, scripts=1, failed=bool(wrong))
        for fault in wrong:
            print(f"{seed}: {fault}", flush=True)
    print(json.dumps(total))
    sys.exit(bool(total["failed"]))
