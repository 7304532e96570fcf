"""Findings on the user's own code, from real workers under the real profiler."""

import importlib
import json
import re
import textwrap

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from autotune.loading.objects import package_of, package_of_builtin
from autotune.profiles.builder import rounded
from autotune.report.analysis import overall_gain
from autotune.report.time_breakdown import StageTime, largest_stages

# Either may lead, as tests run side by side.
OF_OTHER_PROGRAMS = "Loading and other programs fill the cores", "Other programs take the cores"
DATA = """
    import collections, gc, io, json, time, zipfile
    import numpy as np, torch
    from PIL import Image, ImageFilter

    Pair = collections.namedtuple("Pair", "x y")

    class Cheap:
        def __call__(self, image):
            return image.crop((0, 0, 96, 96))

    class Dear:
        def __call__(self, image):
            return image.filter(ImageFilter.MedianFilter(5))  # dear

    class Chain:
        def __init__(self, *links):
            self.links = links

        def __call__(self, image):
            for link in self.links:
                image = link(image)
            return image

    class Data(torch.utils.data.Dataset):
        def __init__(self, kind, length=100_000):
            self.kind, self.length, self.chain = kind, length, Chain(Cheap(), Chain(Dear()), Cheap())
            Image.effect_noise((600, 600), 60).convert("RGB").save(file := io.BytesIO(), "JPEG")
            self.file, self.text = file.getvalue(), json.dumps(list(range(20_000))).encode()
            with zipfile.ZipFile(archive := io.BytesIO(), "w") as members:
                for number in range(600):
                    members.writestr(str(number), "")
            self.archive = archive.getvalue()

        def __len__(self):
            return self.length

        def __getitem__(self, index):
            if self.kind == "chain":
                self.chain(Image.new("RGB", (96, 96)))
            if self.kind == "jpeg":
                Image.open(io.BytesIO(self.file)).convert("L")  # decodes
            if self.kind == "json":
                json.loads(self.text.decode())  # parses
            if self.kind == "opens":
                zipfile.ZipFile(io.BytesIO(self.archive)).read("0")
            if self.kind == "tuples":
                list(map(Pair, range(3000), range(3000)))  # pairs
            if self.kind == "wait":
                time.sleep(0.002)  # waits
            return torch.zeros(2**18)[:8] if self.kind == "view" else np.zeros(4096, np.float32)

    def from_lists(samples):
        return torch.tensor(list(samples))  # builds

    def as_list(samples):
        return samples

    def collecting():
        def step(batch):
            time.sleep(0.01)
            gc.collect()  # collects
        return step

    class Counting(torch.utils.data.Sampler):
        def __init__(self, dataset):
            self.length = len(dataset)

        def __len__(self):
            return self.length

        def __iter__(self):  # samples
            time.sleep(1.5)
            yield from range(self.length)
"""


def line_of(word):
    return next(f"data.py:{n}" for n, line in enumerate(textwrap.dedent(DATA).splitlines(), 1) if f"# {word}" in line)


def configure(project, kind, collate=None, length=100_000, loader=(), **keys):
    project.write("data.py", DATA)
    loader = {"batch_size": 16, "num_workers": 1, **dict(loader)} | (
        {"collate_fn": f"data.py:{collate}"} if collate else {}
    )
    dataset = {"_target_": "data.py:Data", "kind": kind, "length": length}
    fixed = {
        "num_workers": 1,
        "prefetch_factor": 2,
        "worker_threads": 1,
        "persistent_workers": False,
        "intra_op_threads": 1,
        "boost": False,
    }
    fixed |= {knob: value for knob, value in loader.items() if knob in fixed}
    return {"loader": loader, "search": fixed, "step": {"sleep_ms": 3}, "dataset": dataset} | keys


def breakdown(project, *arguments, **options):
    with project.local(**configure(project, *arguments, **options)) as host:
        return host.ask("inspect").sample_costs.breakdown


@pytest.mark.parametrize(
    ("kind", "collate", "expected"),
    [
        ("jpeg", None, ("decoding", "", "decodes", "PIL")),
        ("json", None, ("reading", "", "parses", "json")),
        ("tuples", None, ("reading", "", "pairs", "")),
        ("wait", None, ("reading", "", "waits", "time")),
        ("plain", "from_lists", ("collate", "", "builds", "torch")),
    ],
)
def test_the_dearest_spot_has_its_stage_the_users_line_and_the_package(project, kind, collate, expected):
    hotspots = breakdown(project, kind, collate).hotspots
    stage, name, word, package = expected
    assert (hotspots[0].stage, hotspots[0].name, hotspots[0].place, hotspots[0].package) == (
        stage,
        name,
        line_of(word),
        package,
    )
    assert (hotspots[0].blocked > hotspots[0].cpu) == (kind == "wait")
    assert {each.place.partition(":")[0] for each in hotspots} <= {"data.py", ""}
    assert any(each.stage == "decoding" for each in hotspots) == (kind == "jpeg")


def test_memory_behind_views_is_counted(project):
    assert breakdown(project, "view", "as_list").hidden_bytes == 2**20 - 32


def test_a_library_outside_site_packages_is_not_the_users_code(project, monkeypatch):
    project.write("libs/reader-1.0.dist-info/RECORD", "reader/__init__.py,,\n")
    files = project.write("libs/reader/__init__.py", ""), project.write("libs/mine.py", "")
    monkeypatch.syspath_prepend(project.folder / "libs")
    assert [package_of(str(file)) for file in files] == ["reader", None]


@pytest.mark.parametrize(("kind", "fix"), [("opens", "make it once in each worker"), ("json", ""), ("chain", "")])
def test_a_fix_is_given_only_where_the_measurement_supports_it(project, kind, fix):
    with project.local(**configure(project, kind)) as host:
        findings = host.search_knobs().findings
    first = next(each for each in findings if each.title not in OF_OTHER_PROGRAMS)
    assert first.place.startswith("data.py:") and first.gain > 1
    assert fix in first.next_step if fix else first.next_step == ""


def test_a_dear_transform_leads_the_findings_and_reaches_a_teammate(project):
    project.configure(**configure(project, "chain"))
    found = project.search()
    first, stages = next(each for each in found["findings"] if each["title"] not in OF_OTHER_PROGRAMS), found["stages"]
    assert (first["kind"], first["place"]) == ("transform", line_of("dear")) and first["gain"] > 1
    assert "Dear" in first["title"] and "ecod" not in json.dumps(found["findings"])
    assert stages["loading"][0]["stage"] == "Dear" and stages["loading"][0]["package"] == "PIL"
    rate = 16 / sum(each["seconds"] for each in stages["loop"])
    assert rounded(rate) == found["measured"]["samples_per_sec"]
    profile = yaml.safe_load(project.profiles()[0].read_text())
    stored = next(each for each in profile["findings"] if not each.startswith(OF_OTHER_PROGRAMS))
    assert str(project.folder) not in str(profile) and line_of("dear") in stored
    assert line_of("dear") in project.run("show", env={"AUTOTUNE_RANKS": "2"}).stdout
    project.run("report")
    assert re.search(r'Dear <span class="quiet">data.py', (project.folder / "autotune-report.html").read_text())


def test_a_collection_in_every_step_is_named_in_a_short_result(project):
    project.configure(**configure(project, "plain", step="data.py:collecting"))
    printed = project.run("search").stdout
    assert "1. Garbage collection slows the step" in printed and line_of("collects") in printed
    others = re.findall(r"^\s*[2-9]\. (.*)", printed, re.MULTILINE)
    assert all(line.startswith(OF_OTHER_PROGRAMS) for line in others) and len(printed.splitlines()) < 30


def test_a_slow_sampler_is_named_and_counts_in_the_rate_of_a_long_epoch(project):
    loader = {"sampler": "data.py:Counting", "persistent_workers": True}
    with project.local(**configure(project, "plain", length=16 * 400, loader=loader, step={"sleep_ms": 10})) as host:
        found = host.search_knobs()
    (stall,) = (each for each in found.findings if (each.kind, each.about) == ("startup", "tuned"))
    assert stall.place == line_of("samples") and "workers" not in stall.evidence
    assert found.measured.samples_per_sec < 16 * 400 / (1.5 + 400 * 0.01)


@given(st.lists(st.floats(1e-6, 10), min_size=1, max_size=30), st.integers(2, 8))
def test_a_shortened_lane_keeps_its_sum(seconds, most):
    lane = tuple(StageTime(str(number), each) for number, each in enumerate(sorted(seconds, reverse=True)))
    short = largest_stages(lane, most)
    assert len(short) <= most and sum(each.seconds for each in short) == pytest.approx(sum(seconds))


def test_a_gain_in_a_part_of_the_run_counts_for_that_part():
    assert overall_gain(1e9, 0.5) == pytest.approx(2) and overall_gain(3, 1) == pytest.approx(3)


@pytest.mark.parametrize(("name", "package"), [("Connection.execute", "sqlite3"), ("ndarray.astype", "numpy")])
def test_a_native_call_is_given_to_the_package_that_has_it(name, package):
    for module in ("multiprocessing.connection", package):  # the first also has a class `Connection`
        importlib.import_module(module)
    assert package_of_builtin(name) == package
