"""The user's choices, from the config's text to what training gets."""

import dataclasses
import json
import shlex

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune import AutotuneWarning, ConfigError, load_tuned_loader, tuned_settings
from autotune.config.train_config import load_config
from autotune.hosts.launch import choice_placeholders, script_command
from autotune.profiles.storage import stale_keys, write_profile
from autotune.safety.comparison import describe_difference

DATASET = """
    dataset: {_target_: "data.py:make", kind: "${choice:kind}", name: "is-${choice:kind}"}
    search:
      choices:
        kind: [off, 1.10, fast]
"""


def picking(project, **picks):
    write_profile(profile := dataclasses.replace(project.profile(num_workers=0), choices=picks))
    return profile


@pytest.fixture
def configured(project):
    project.write("data.py", "def make(**given): return [given]")
    project.write("train_cfg.yaml", DATASET)
    return project


def test_a_reference_gets_todays_value_and_then_the_profiles_with_its_type(configured):
    with pytest.warns(AutotuneWarning, match="no profile"):
        assert load_tuned_loader().dataset == [{"kind": False, "name": "is-off"}]
    picking(configured, kind=1.1)
    assert load_tuned_loader().dataset == [{"kind": 1.1, "name": "is-1.10"}]
    assert tuned_settings().choices == {"kind": 1.1}
    assert json.loads(configured.run("export").stdout)["choices"] == {"kind": 1.1}


def test_a_dataset_that_is_passed_in_is_told_of_the_pick(configured, monkeypatch):
    monkeypatch.setattr("autotune.api.loaders._has_read_choices", False)
    picking(configured, kind="fast")
    with pytest.warns(AutotuneWarning, match="kind=fast, which cannot reach"):
        load_tuned_loader([0])


def test_a_profile_picks_only_what_the_config_offers_today(configured):
    profile = picking(configured, kind="rm -rf")
    assert stale_keys(profile, load_config(None)) == ["search.choices"]
    picking(configured, kind="fast")
    configured.write("train_cfg.yaml", DATASET.replace("[off,", "[slow,"))
    with pytest.warns(AutotuneWarning, match="search.choices changed"):
        assert tuned_settings().choices == {"kind": "slow"}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("[off, 1.10, fast]", "fast", "kind: expected a list"),
        ("[off, 1.10, fast]", "[]", "kind: expected a list"),
        ("[off, 1.10, fast]", "[a, [b]]", "as each value"),
        ("[off, 1.10, fast]", "[1.1, 1.10]", "1.10 twice"),
        ("[off, 1.10, fast]", "{values: [a], change_data: true}", "changes_data"),
        ("[off, 1.10, fast]", "{values: [a], tolerance: much}", "kind.tolerance"),
        ("kind: [", "knid: [", "names the choice 'kind'"),
        ("kind: [", "scratch: [", "needs a name"),
        ("[off, 1.10, fast]", "{off, fast}", "square brackets"),
        ("kind: [", "- kind: [", "without a dash"),
        ("kind: [", "tolerance: 1\n        kind: [", "belongs inside a choice"),
    ],
)
def test_a_bad_choice_is_named(configured, old, new, words):
    configured.write("train_cfg.yaml", DATASET.replace(old, new))
    with pytest.raises(ConfigError, match=words):
        load_config(None)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")))
def test_any_value_stays_one_argument(value):
    words = ["V={a}", "python", "{a}", "--x={a}", "{b}", "{c}"]
    command, environment = script_command(words, {"a": value, "b": None, "c": "{a}"}, None)
    assert command[1:] == [value, f"--x={value}", "{a}"] and environment["V"] == value


def test_a_value_is_not_given_to_a_shell_as_text():
    with pytest.raises(ConfigError, match="a shell would read"):
        script_command(["bash", "-lc", "python train.py {a}"], {"a": "x; y"}, None)


SCRIPTED = """
    command: MODE={mode} python train.py --name {name} {flag}
    search:
      choices:
        mode: [on, off]
        name: [plain, "a b; $(c)"]
        flag: [null, --fast]
"""


@pytest.mark.parametrize("typed", ["{nmae}", "${name}", "${choice:name}", "{choice:name}"])
def test_a_mistyped_placeholder_is_named(project, typed):
    project.write("train_cfg.yaml", SCRIPTED.replace("{name}", f"{typed} {{shard}} ${{HOME}}"))
    with pytest.raises(ConfigError, match=r"The choice 'name' goes there as \{name}"):
        load_config(None)


def test_a_choice_that_can_have_no_effect_is_remarked_on_before_the_search(project):
    project.write("train_cfg.yaml", SCRIPTED.replace(" {flag}", " {shard}").replace("on, off", "on off"))
    done = project.run("search", "--dry-run")
    assert "'mode' has one value, 'on off'" in done.stderr and "names the choice 'flag'" in done.stderr
    assert "choice flag: null, --fast" in done.stdout


def test_an_untouched_template_gives_way_to_a_command_and_an_edited_one_does_not(project):
    project.run("init")
    template, words = project.path.read_text(), ("search", "--dry-run", "--", "python", "train.py")
    project.run(*words)
    assert load_config(None).command == ["python", "train.py"]
    project.path.write_text(edited := template.replace("64", "32"))
    assert "not overwritten" in project.run(*words, status=2).stderr and project.path.read_text() == edited


def test_run_and_export_give_a_command_its_picks_as_they_were_typed(project):
    project.write("train.py", "import json, os, sys; print(json.dumps([os.environ.get('MODE'), *sys.argv[1:]]))")
    project.write("train_cfg.yaml", SCRIPTED)
    assert choice_placeholders(load_config(None), ()) == {"mode": "on", "name": "plain", "flag": None}
    picking(project, mode=False, name="a b; $(c)", flag="--fast")
    assert json.loads(project.run("run").stdout) == ["off", "--name", "a b; $(c)", "--fast"]
    assert json.loads(project.run("run", "--watch").stdout) == ["on", "--name", "plain"]
    assert "has no {mode}" in project.run("run", "--", "python", "train.py", "{name}", "{flag}").stderr
    assert "export MODE=off" in project.run("export", "--format", "env").stdout
    exported = project.run("export", "--format", "timm")
    assert shlex.split(exported.stdout)[-3:] == ["--name", "a b; $(c)", "--fast"] and "mode=off" in exported.stderr


def batches(**parts):
    return [{f"batch[{name!r}] (0)": np.array(value) for name, value in parts.items()}]


IMAGE = np.zeros((2, 4, 4), np.uint8)


@pytest.mark.parametrize(
    ("other", "tolerance", "words"),
    [
        ({}, 0, None),
        ({"image": IMAGE + 1}, 1, None),
        ({"image": IMAGE + 2}, 1, "differs by up to 2, in 100.0%"),
        ({"image": IMAGE.astype("f4")}, 9, "is float32 of shape"),
        ({"label": [1, 3]}, 9, "is [1, 3], and was [1, 2]"),
        ({"mean": [np.nan, np.nan]}, 9, "up to inf"),
        ({"more": 1}, 0, "only one of them has batch['more']"),
    ],
)
def test_batches_are_compared_within_the_tolerance_and_labels_exactly(other, tolerance, words):
    today = {"image": IMAGE, "label": [1, 2], "mean": [0.5, np.nan]}
    found = describe_difference((batches(**today),) * 2, (batches(**today | other),), tolerance)
    assert words in found if words else found is None


def test_samples_that_stay_random_prove_nothing():
    assert "stay random" in describe_difference((batches(x=[0.1]), batches(x=[0.2])), (batches(x=[0.1]),), 1)
