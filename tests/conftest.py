import contextlib
import gc
import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from hypothesis import settings

from autotune.config import errors
from autotune.config.knobs import DEFAULT_CACHE_LIMIT
from autotune.config.settings import Settings, with_knobs
from autotune.config.train_config import HASH_VERSION, load_config
from autotune.hosts.factories import build_runner
from autotune.hosts.messages import HostSetup
from autotune.live_run import run as live_run
from autotune.loading.boosts import set_cache_limit
from autotune.measure.evidence import Evidence, build_space
from autotune.measure.feed import FeedContext
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import Request
from autotune.measure.timeline import Meter
from autotune.profiles.machine import detect
from autotune.profiles.storage import Measured, Profile, profile_folder, write_profile
from autotune.report.outcome import conclude
from autotune.safety.late_check import _checked
from autotune.search.boosts import BoostSearch
from autotune.search.result import SearchResult
from autotune.search.run import SearchOptions, hosted, wait_for_workload
from autotune.search.session import Progress, Session
from autotune.search.study import Study
from autotune.training.tuned_feed import _recent

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
if sys.platform != "win32":  # a forkserver is the default from Python 3.14
    multiprocessing.set_forkserver_preload(["tests.workloads", "autotune.hosts.handler"])

ROOT = Path(__file__).parent.parent
WORKLOADS = Path(__file__).with_name("workloads.py")
BIN = Path(sys.executable).parent
# The GPU benchmark runs some tests where autotune is not installed, and its dependencies are on PYTHONPATH.
AUTOTUNE = [str(BIN / "autotune")] if (BIN / "autotune").exists() else [sys.executable, "-m", "autotune"]
IMPORTABLE = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
FORK = {"batch_size": 4, "multiprocessing_context": "fork"}  # for a config whose workers must share what the host has
# For a search that is not about the knobs: it only has to find that more workers are faster.
FEW_KNOBS = {
    "num_workers": [0, 4],
    "persistent_workers": False,
    "prefetch_factor": 2,
    "intra_op_threads": 1,
    "worker_threads": 1,
    "boost": False,
}
HEARS_CTRL_C = ("env", "--default-signal=INT")  # a prefix: tests that run in the background inherit ignoring it
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
UNGUARDED = "this kernel cannot give the file guard's layer"
# `-m quick`: the tests whose id has one of these parts. They start few processes, or show that the parts fit together.
QUICK = (
    "tests/config/",
    "tests/profiles/",
    "tests/measure/test_feed",
    "tests/measure/test_timeline",
    "tests/measure/test_window",
    "tests/measure/test_accelerator",
    "tests/accelerator/test_pinning",
    "tests/loading/test_",
    "tests/loading/cache/test_store",
    "tests/loading/cache/test_encoding",
    "tests/loading/cache/test_user_code",
    "tests/guard/test_guard",
    "tests/search/test_simulated",
    "tests/search/test_boosting",
    "tests/search/test_combinations",
    "tests/report/test_diagnosis",
    "tests/report/test_epoch",
    "tests/report/test_exports",
    "tests/report/test_script_findings",
    "tests/live_run/test_tuner",
    "tests/live_run/test_watch",
    "tests/training/test_generated_scripts.py::test_a_few",
    "tests/test_released",
    "the_commands_import_no_torch",
    "is_reseeded",
    "one_host_serves",
    "an_unmodified_script",
    "it_gains_keeps_the_order",
)


# These have the longest tests. Started first, they leave no core idle at the end.
LONGEST = ("tests/test_integrations", "tests/hosts/", "tests/search/", "tests/safety/")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*map(item.nodeid.startswith, LONGEST), True].index(True))


def pytest_itemcollected(item):
    if any(part in item.nodeid for part in QUICK):
        item.add_marker("quick")


def pytest_terminal_summary(terminalreporter):
    """A skipped guard test leaves the first promise untested, so it must not hide among other skips."""
    skipped = [each for each in terminalreporter.stats.get("skipped", []) if UNGUARDED in str(each.longrepr)]
    if skipped:
        terminalreporter.section(
            f"THE FILE GUARD WAS NOT FULLY TESTED: {len(skipped)} tests skipped", "!", red=True, bold=True
        )
        for each in skipped:
            terminalreporter.line(f"{each.nodeid}: {each.longrepr[2]}")


def ref(name, **arguments):
    return {"_target_": f"{WORKLOADS}:{name}", **arguments}


def outcome_of(config, decision):
    """The outcome of a search that ends after its knobs."""
    return conclude(SearchResult(config, BoostSearch(decision, {}), decision.recommendation))


_earlier_children = set()


def own_children():
    """The running processes that this test has started. An earlier test's may live on until they are collected."""
    return [child for child in multiprocessing.active_children() if child.pid not in _earlier_children]


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    _earlier_children.update(child.pid for child in multiprocessing.active_children())
    if _earlier_children & {child.pid for child in multiprocessing.active_children()}:
        gc.collect()  # so that their descriptors and threads do not go in the middle of this test
    before = dict(os.environ)
    for name in before:
        if name.startswith(("AUTOTUNE", "_AUTOTUNE", "SLURM")) or "WORLD_SIZE" in name:
            del os.environ[name]

    errors.warn_once.cache_clear()
    _checked.clear()
    _recent.clear()
    if node := sys.modules.get("autotune.loading.cache.node"):  # it can be imported only on Linux
        node._store_for.cache_clear()
    set_cache_limit(DEFAULT_CACHE_LIMIT)
    yield
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(before)


class Project:
    """A user's folder."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "train_cfg.yaml"

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def configure(self, dataset=None, **keys):
        plain = {} if "command" in keys else {"dataset": dataset or ref("Slow"), "step": {"sleep_ms": 10}}
        self.path.write_text(yaml.safe_dump({"loader": {"batch_size": 4}} | plain | keys))
        return load_config(self.path)

    def profile(self, searched=None, machine=None, measured=None, requires=None, **knobs):
        config, machine = load_config(self.path), machine or detect(1)
        profile = Profile(
            profile_folder(config) / f"{machine.name}.yaml",
            Settings(**knobs),
            tuple(knobs if searched is None else searched),
            measured or Measured("faster", 100.0),
            machine,
            {"hash_version": HASH_VERSION, "hashes": config.hashes},
            requires or {},
        )
        write_profile(profile)
        return profile

    def profiles(self):
        return sorted(self.folder.glob("tuned/*/*"))

    def start(self, *words, env=None, prefix=()):
        return subprocess.Popen(
            [*prefix, *AUTOTUNE, *words],
            cwd=self.folder,
            env=os.environ | IMPORTABLE | {"PROJECT": str(self.folder)} | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *words, status=0, **options):
        process = self.start(*words, **options)
        out, err = process.communicate()
        assert process.returncode == status, out + err
        return subprocess.CompletedProcess(words, status, out, err)

    def search(self, *words, **options):
        return json.loads(self.run("search", "--json", *words, **options).stdout)

    def log(self):
        return "".join(path.read_text(errors="replace") for path in self.folder.glob(".autotune/*/*/output.log"))

    def marks(self, name):
        """The lines that a workload noted with `workloads.mark`."""
        return path.read_text().splitlines() if (path := self.folder / name).exists() else []

    def processes(self):
        """Live processes that were started for this project."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("PROJECT") == str(self.folder) and process.status() != "zombie":
                    found.append(process)
        return found

    @contextlib.contextmanager
    def host(self, dataset=None, ranks=1, **keys):
        """Answer requests in a host process, as a search does."""
        config = self.configure(dataset, **keys)
        with hosted(config, SearchOptions(ranks=ranks), Progress()) as (runner, _):
            yield Host(config, runner, wait_for_workload(runner, 200, time.monotonic() + 200))

    @contextlib.contextmanager
    def local(self, dataset=None, **keys):
        """Answer requests in this process, which spares the import of torch. Nothing ends a hang here."""
        config, meter, threads = self.configure(dataset, **keys), Meter(), torch.get_num_threads()
        with tempfile.TemporaryDirectory() as folder, meter.watching():
            runner = build_runner(config, HostSetup(), FeedContext(meter, Heartbeat(folder)), lambda phase: None, False)
            try:
                yield Host(config, runner, runner.start())
            finally:
                runner.close()
                torch.set_num_threads(threads)


class Host:
    def __init__(self, config, runner, workload):
        self.config, self.runner, self.workload = config, runner, workload

    def search_knobs(self):
        """Search the knobs alone, and return the outcome."""
        evidence = Evidence(self.workload, build_space(self.config.candidates, self.workload))
        session = Session(self.runner, Study(evidence.space, 0), math.inf, math.inf)
        return outcome_of(self.config, session.search_knobs(evidence))

    def ask(self, kind, seconds=0.2, **knobs):
        return self.runner.run(Request(kind, with_knobs(self.workload.baseline, **knobs), seconds=seconds))

    def measure(self, kind="trial", **knobs):
        record = self.ask(kind, **knobs)
        assert record.measurement, record.failure
        return record.measurement

    def check(self, workers, kind="check"):
        record = self.ask(kind, num_workers=workers)
        assert record.check, record.failure
        return record.check


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


@pytest.fixture
def forking():
    """Workers of this process are forked, and so share its files and pages, also where that is not the default."""
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def runs(project, forking, monkeypatch):
    """The live runs of a test in this process. They end with it."""
    made, real = [], live_run.LiveRun
    monkeypatch.setattr(live_run, "LiveRun", lambda *given, **options: made.append(real(*given, **options)) or made[-1])
    yield made
    for run in made:
        run.report()
    live_run._runs.clear()


@pytest.fixture
def without_trials(monkeypatch):
    """A live run tries no settings by itself, as it would whenever the machine is slow enough."""
    monkeypatch.setattr("autotune.live_run.tuner.LiveTuner.see", lambda *arguments: None)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
