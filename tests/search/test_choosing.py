"""Searches of the user's choices, with real hosts."""

import json

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from autotune import load_tuned_loader

DATA = """
    import os, random, time, torch

    class Data(torch.utils.data.Dataset):
        def __init__(self, reader, size=4):
            with open(os.environ["PROJECT"] + "/starts", "a") as starts:
                print(reader, size, file=starts)
            self.delay, self.size = {"slow": 0.004, "quick": 0.001, "wrong": 0}[reader], size
            self.order, self.shift = torch.randperm(100_000), 0.5 * (reader == "wrong")

        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            time.sleep(self.delay * self.size)
            return torch.full([self.size], float(self.order[index]) + random.random() + self.shift)
"""
SCRIPT = """
    import os, sys, torch
    from data import Data

    if __name__ == "__main__":
        weight = torch.zeros(1, requires_grad=True)
        for batch in torch.utils.data.DataLoader(Data(os.environ["READER"]), 2, shuffle=True, num_workers=1):
            weight.sum().backward()
            if sys.argv[1:]:
                sys.exit(print(os.environ["READER"]))
"""
FIXED = {
    "num_workers": 1,
    "prefetch_factor": 2,
    "persistent_workers": False,
    "worker_threads": 1,
    "intra_op_threads": 1,
}


def test_the_fastest_value_with_the_same_data_wins_and_the_others_are_explained(project, monkeypatch):
    project.write("data.py", DATA)
    choices = {"size": {"values": [4, 1], "changes_data": True}, "reader": ["slow", "wrong", "missing", "quick"]}
    dataset = {"_target_": "data.py:Data", "reader": "${choice:reader}", "size": "${choice:size}"}
    loader = {"batch_size": 4, "num_workers": 1, "shuffle": True}
    project.configure(dataset, step={"sleep_ms": 1}, loader=loader, search=FIXED | {"choices": choices})
    found = project.search()
    assert found["choices"] == {"reader": "quick", "size": 1} and found["verdict"] == "faster" and found["speedup"] > 2
    reasons = {each["scope"]: each["reason"] for each in found["excluded"]}
    assert "differs by up to 0.5" in reasons["reader=wrong"] and "KeyError" in reasons["reader=missing"]
    starts = project.marks("starts")
    assert starts[:5] == ["slow 4", "wrong 4", "missing 4", "quick 4", "quick 1"] and len(starts) <= 8
    assert not {"wrong 1", "missing 1"} & set(starts)
    storage = JournalStorage(JournalFileBackend(str(next(project.folder.glob(".autotune/*/*/study.log")))))
    study = optuna.load_study(study_name="autotune", storage=storage)
    assert {"choice.reader": 3, "choice.size": 1, "num_workers": 1}.items() <= study.best_params.items()
    assert '"specimens": [' not in next(project.folder.glob(".autotune/*/*/trials.jsonl")).read_text()
    project.run("report")
    assert "reader=quick, size=1" in (project.folder / "autotune-report.html").read_text()
    monkeypatch.setenv("PROJECT", str(project.folder))
    assert load_tuned_loader(strict=True).dataset.delay == 0.001


def test_a_script_gets_its_choice_as_a_variable_in_the_search_and_under_run(project):
    project.write("data.py", DATA.replace('os.environ["PROJECT"] + "/starts"', "os.devnull"))
    project.write("train.py", SCRIPT)
    search = FIXED | {"allow_writes": True, "choices": {"reader": ["slow", "quick"]}}
    project.configure(command="READER={reader} python train.py", loader={}, search=search)
    assert "reader: slow -> quick" in project.run("search").stdout
    assert project.run("run", "--", "READER={reader}", "python", "train.py", "once").stdout == "quick\n"
    assert json.loads(project.run("show", "--json").stdout)["profiles"][0]["choices"] == {"reader": "quick"}


def test_a_rival_gets_the_knobs_that_todays_search_changed(project):
    project.write("data.py", DATA.replace("100_000", "16") + "\n    def begin(worker):\n        time.sleep(0.3)\n")
    loader = {"batch_size": 4, "num_workers": 1, "worker_init_fn": "data.py:begin"}
    search = FIXED | {"persistent_workers": "auto", "boost": False}
    search["choices"] = {"reader": {"values": ["slow", "quick"], "changes_data": True}}
    dataset = {"_target_": "data.py:Data", "reader": "${choice:reader}"}
    project.configure(dataset, step={"sleep_ms": 1}, loader=loader, search=search)
    found = project.search()
    assert found["choices"]["reader"] == "quick" and found["settings"]["persistent_workers"]
