import dataclasses
import os
import pickle
import subprocess
import sys
import time

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from autotune import ConfigError
from autotune.config import train_config, values
from autotune.config.knobs import BOOSTS, KNOBS
from autotune.config.references import import_reference
from autotune.config.settings import Settings
from autotune.config.train_config import load_config
from tests.conftest import IMPORTABLE, ref

CLEAN = """\
dataset: data.py:make
step: {sleep_ms: 30}
loader:
  batch_size: 1000
  num_workers: 10
  shuffle: true
search:
  budget: 120
  prefetch_factor: [2, 4]
"""
SAME = {
    "bom and crlf": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "exponent": CLEAN.replace("1000", "1e3"),
    "yes": CLEAN.replace("true", "yes"),
    "quoted": CLEAN.replace("1000", '"1000"').replace("true", "'True'").replace("30", "'30'"),
    "padded": CLEAN.replace(": 10\n", ": 010\n"),
    "minutes": CLEAN.replace("120", "2 min").replace("[2, 4]", "[4, '2', 2]"),
    "empty": CLEAN + "name:\ncount_samples:\n",
    "merge": "x-base: &base {batch_size: 1000, shuffle: no}\n" + CLEAN.replace("batch_size: 1000", "<<: *base"),
    "nested": "model: !custom {lr: 1}\nautotune:\n" + "".join(f"  {line}\n" for line in CLEAN.splitlines()),
}


def load(project, content):
    project.path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(project.path)


@pytest.mark.parametrize("form", SAME)
def test_a_config_as_people_write_it_equals_the_clean_one(project, form):
    assert load(project, SAME[form]) == load(project, CLEAN)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("num_workers", "num_worker"), ["loader.num_worker", "Did you mean 'num_workers'"]),
        (CLEAN + "step: {sleep_ms: 3}\n", ["step", "repeated on lines 2 and 10"]),
        (CLEAN.replace(": 10\n", ": many\n"), ["loader.num_workers", "whole number", "many"]),
        (CLEAN.replace(": 10\n", ": -1\n"), ["loader.num_workers", "0 or more"]),
        (CLEAN.replace("1000", "true"), ["loader.batch_size"]),
        (CLEAN.replace("120", "soon"), ["search.budget", "2m"]),
        (CLEAN.replace("[2, 4]", "[]"), ["search.prefetch_factor"]),
        (CLEAN.replace("  shuffle", "\tshuffle"), ["line 6", "tabs"]),
        (CLEAN.replace("dataset: ", "dataset:\xa0"), ["non-breaking"]),
        ("command: python\xa0train.py\n", ["command", "non-breaking"]),
        (f"```yaml\n{CLEAN}```\n", ["line 1", "Markdown"]),
        (CLEAN.replace("  shuffle", "shuffle"), ["shuffle", "under 'loader:'"]),
        (CLEAN.replace("data.py:make", "data.py"), ["dataset", "data.py:name"]),
        (CLEAN + "command: python train.py\n", ["command", "one or the other"]),
        (CLEAN.replace("shuffle: true", "shuffle: true\n  sampler: s.py:s"), ["loader.shuffle", "sampler"]),
        (CLEAN.replace(": 10\n", ": 0\n  persistent_workers: on\n"), ["persistent_workers", "needs workers"]),
        (CLEAN + "name: ../elsewhere\n", ["name", "slashes"]),
        (CLEAN + "name: ..\n", ["name"]),
        ("command: python a.py && python b.py\n", ["command", "shell"]),
        ("command: python a.py -b {batch_size}\n", ["loader.batch_size", "that you use now"]),
        ("", ["dataset", "missing"]),
        ("- a\n", ["key: value"]),
        ("dataset: !!python/object/apply:os.getcwd []\n", ["not valid YAML"]),
        (b"dataset: caf\xe9.py:make\n", ["UTF-8"]),
        ("<<<<<<< HEAD\n" + CLEAN, ["merge conflict"]),
    ],
)
def test_a_fault_names_the_file_the_key_and_the_fix(project, content, words):
    with pytest.raises(ConfigError) as raised:
        load(project, content)
    assert all(word in str(raised.value) for word in ["train_cfg.yaml", *words]), raised.value


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("# " + "x" * 300_000, "larger than"),
        ("dataset: " + "[" * 5000 + "]" * 5000, "nested"),
        ("dataset: &a [*a]", "nested"),
        ("x-0: &a0 [1]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)), "aliases"),
        (f"x-0: &a {'x' * 100_000}\ncommand: [{'*a, ' * 25_000}]", "text once its aliases"),
    ],
    ids=["size", "depth", "cycle", "expansion", "long text"],
)
def test_a_config_beyond_the_limits_is_refused_quickly(project, content, words):
    began = time.process_time()
    with pytest.raises(ConfigError, match=words):
        load(project, content)
    assert time.process_time() - began < 5


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        ("dta.py:make", "Did you mean 'data.py'"),
        ("data.py:mkae", "Did you mean 'make'"),
        ({"_target_": "data.py:make", "root": "${env:NO_SUCH_ROOT}"}, "NO_SUCH_ROOT is not set"),
    ],
)
def test_what_a_config_names_is_looked_for_without_running_it(project, dataset, words):
    project.write("data.py", "raise SystemExit\ndef make(): ...")
    with pytest.raises(ConfigError, match=words):
        project.configure(dataset).check_references()


def test_references_nest_and_expand(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.folder / "häuschen"))
    monkeypatch.setenv("WHERE", "${config_dir}")
    project.write("häuschen/données.py", "def make(*values, **named): return values, named")
    spec = {
        "_target_": "~/données.py:make",
        "_args_": ["${config_dir}/a", "${env:WHERE}"],
        "inner": [{"_target_": "fractions.Fraction", "numerator": 2}],
        "later": {"_target_": "builtins:int", "_partial_": True, "base": 2},
    }
    config = project.configure(spec)
    config.check_references()
    positional, named = config.build("dataset", config.dataset)
    assert positional == (f"{project.folder}/a", "${config_dir}")
    assert named["inner"] == [2]
    assert named["later"]("11") == 3


def test_numbers_stay_numbers_as_keys_of_an_argument(project):
    project.write("train_cfg.yaml", "dataset: {_target_: builtins:dict, weights: {0: 1.5, 0.5: 2, no: 3}}")
    config = load_config(project.path)
    assert config.build("dataset", config.dataset) == {"weights": {0: 1.5, 0.5: 2, "no": 3}}


def test_a_wrong_argument_is_a_config_fault(project):
    config = project.configure(ref("Slow", lenght=3))
    with pytest.raises(ConfigError, match=r"dataset: .*lenght.*\(length, ms, width\)"):
        config.build("dataset", config.dataset)


def test_the_hash_follows_the_workload_and_not_the_search(project):
    before = load(project, CLEAN).hashes
    assert load(project, "# note\n" + CLEAN.replace("120", "9")).hashes == before
    after = load(project, CLEAN.replace("1000", "8")).hashes
    assert [key for key in before if before[key] != after[key]] == ["loader.batch_size"]


KEYS = st.sampled_from(["dataset", "step", "loader", "search", "command", "name", "batch_size", "_target_", "budget"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.just("a.py:b")


@given(st.dictionaries(KEYS, st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(KEYS, v), max_leaves=6)))
def test_any_document_loads_or_gives_a_config_error(tmp_path_factory, document):
    (path := tmp_path_factory.getbasetemp() / "any.yaml").write_text(yaml.safe_dump({"dataset": "a.py:b"} | document))
    try:
        assert load_config(path).name
    except ConfigError as error:
        assert "any.yaml" in str(error)


@given(st.integers(0, 99), st.integers(1, 59))
def test_durations_add_up(minutes, seconds):
    assert values.duration(f"{minutes}m {seconds}s") == 60 * minutes + seconds


@pytest.mark.parametrize("written", ["cache/", "[cache]", "['${config_dir}/cache']", "[./other/../cache]"])
def test_writable_paths_lie_beside_the_config(project, written):
    config = load_config(project.write("code/cfg.yaml", f"command: python a.py\nsearch:\n  writable: {written}"))
    assert config.writable == (str(project.folder / "code/cache"),)


def test_each_knob_has_a_field_in_settings_and_a_name_that_no_other_key_has():
    assert {field.name for field in dataclasses.fields(Settings)} == {*KNOBS, "boosts"}
    keys = [
        *KNOBS,
        *BOOSTS.keys() - {"cache"},
        *(train_config._SEARCH_OPTIONS.keys() | train_config._SIMPLE_ARGUMENTS.keys()),
    ]
    assert len(set(keys)) == len(keys)


def test_a_boost_whose_value_is_a_count_is_used_only_on_request():
    assert all(boost.on or boost.on_request for boost in BOOSTS.values())


@pytest.mark.parametrize("name", ["json.py", "data.v2.py"])
def test_a_file_whose_name_cannot_be_its_modules_is_found_by_a_process_that_is_not_forked(project, monkeypatch, name):
    monkeypatch.setattr(sys, "path", sys.path[:])
    project.write(f"my data/{name}", "class Data:\n    size = 7\n")
    pickled = pickle.dumps(import_reference(f"my data/{name}:Data", project.folder)())
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).size)"
    assert (
        subprocess.check_output([sys.executable, "-c", program], input=pickled, env=os.environ | IMPORTABLE) == b"7\n"
    )
