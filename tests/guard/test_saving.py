"""Whole searches of scripts that save, with the tree compared before and after."""

import importlib.util
import os
import signal
import tempfile
from pathlib import Path
from unittest.mock import ANY

import pytest
import yaml

from tests.conftest import Project, wait_until
from tests.guard import saving
from tests.guard.layers import PREFIXES, layers, leftovers, tree

SCRIPT = """
import os, sys, time, torch
from tests.guard.saving import *
from tests.workloads import Slow
torch.multiprocessing.set_start_method("fork", force=True)  # as the script has no __main__ guard
{before}
weight = torch.ones(1, requires_grad=True)
for epoch in range(999):
    for step, batch in enumerate(torch.utils.data.DataLoader(Slow(400, 10), 4)):
        weight.sum().backward()
        time.sleep(0.01)
        if step % 20 == 19:
            {during}
            print("saved", flush=True)
"""
FEW = {"num_workers": [0, 4], "persistent_workers": False, "prefetch_factor": 2, "intra_op_threads": 1}
SAVE = "save(step, 'out/last.pt'); save(step, f'out/new-{step}.pt')"


def prepare(project, before="", during=SAVE, command="python train.py --out out", **search):
    saving.fill(project.folder)
    project.write("train.py", SCRIPT.format(before=before, during=during))
    project.path.write_text(yaml.safe_dump({"command": command, "search": FEW | search}))
    return tree(project.folder)


@layers()
def test_every_way_of_saving_works_and_changes_nothing(project, layer):
    ways = [way.__name__ for way in saving.IN_PYTHON]
    ways += ["with_hugging_face"] * bool(importlib.util.find_spec("tokenizers"))
    ways += ["natively"] * (layer in ("namespaces", "user"))
    before = prepare(project, "\n".join(f"{way}()" for way in [*ways, "starting_afresh"]))
    done = project.run("search", *["--allow-writes"] * (layer == "nothing"), prefix=PREFIXES[layer])
    assert "Faster" in done.stdout and "guard" not in done.stdout and "again" not in done.stderr
    assert done.stderr.count("Your files are safe") == (layer != "nothing")
    assert done.stderr.count("cannot guard your files") == (layer == "nothing")
    assert "saved" in project.log() and tree(project.folder) == before and not leftovers(project)


@layers("nothing")
def test_without_the_kernel_a_search_needs_consent(project, layer):
    prepare(project)
    error = project.run("search", prefix=PREFIXES[layer], status=2).stderr
    assert "cannot guard" in error and "--allow-writes" in error and not project.log()


@layers("namespaces", "docker", "nothing")
def test_checkpoints_are_neither_changed_nor_removed_nor_left(project, layer):
    ending = signal.SIGINT if layer == "docker" else signal.SIGKILL
    start = """
torch.multiprocessing.set_sharing_strategy("file_system")
print("shared", torch.ones(9).share_memory_().untyped_storage()._share_filename_cpu_()[1].decode())
open(f"/dev/shm/own-{os.getpid()}", "w").close()
print(f"shared /own-{os.getpid()}\\ntemporary {tempfile.mkdtemp()}")
save("trial", sys.argv[1] + "/last.pt")
os.chmod(sys.argv[1], 0o500)
os.mkdir("shared")
save("trial", "shared/last.pt")
os.remove("shared/last.pt")
"""
    before = prepare(project, start, command="python train.py {scratch}")
    driver = project.start("search", prefix=PREFIXES[layer])
    wait_until(lambda: "saved" in project.log())
    assert tree(project.folder) == before
    # On ext4 this file would get the number of the one that the script has deleted.
    project.write("shared/notes.txt", "someone else's, in a folder that the script made")
    driver.send_signal(ending)
    driver.communicate()
    wait_until(lambda: not project.processes())
    assert os.listdir("shared") == ["notes.txt"]
    assert tree(project.folder, "shared") == before and not leftovers(project)
    places = {"shared": "/dev/shm", "temporary": ""}
    lines = (line.partition(" ") for line in project.log().splitlines())
    made = [places[kind] + path for kind, _, path in lines if kind in places]
    assert len(made) == 3 and not any(map(os.path.exists, made))


@layers("namespaces", "docker")
def test_a_crash_is_reported_as_it_is_and_changes_nothing(project, layer):
    before = prepare(project, "save(0, 'out/last.pt'); shutil.rmtree('out/old'); raise KeyError('typo')")
    error = project.run("search", prefix=PREFIXES[layer], status=1).stderr
    assert "KeyError: 'typo'" in error and "file guard" not in error
    assert tree(project.folder) == before and not leftovers(project)


@layers("docker")
@pytest.mark.parametrize(
    ("action", "path"),
    [
        ("subprocess.run(['cp', 'out/last.pt', 'out/best.pt'], check=True)", "out/best.pt"),
        ("sqlite3.connect('out/runs.db').execute('create table runs (loss)')", "out/runs.db"),
        ("assert not os.system('chmod 600 out/best.pt; touch out/best.pt; rm out/best.pt')", "out/best.pt"),
        ("save(0, 'out/new.pt'); subprocess.run(['cp', 'out/new.pt', 'out/best.pt'], check=True)", "out/new.pt"),
    ],
)
def test_what_cannot_be_diverted_is_refused_with_the_path_and_the_command(project, layer, action, path):
    before = prepare(project, during=action)
    error = project.run("search", prefix=PREFIXES[layer], status=1).stderr
    assert f"kept the script from using {path}." in error and "python train.py --out '{scratch}'" in error
    assert tree(project.folder) == before and not project.profiles()


@layers("docker")
def test_a_refusal_that_the_script_ignores_is_named_in_the_result(project, layer):
    before = prepare(project, during="os.system('cp out/last.pt out/best.pt')")
    found = project.search(prefix=PREFIXES[layer])
    assert found["verdict"] == "faster" and "out/best.pt" in found["notes"][0] and "{scratch}" in found["notes"][0]
    assert tree(project.folder) == before


@layers("user")
def test_folders_outside_the_project_and_large_ones_are_learnt(project, layer):
    own = Project(project.folder / "code")
    saving.fill(project.folder / "far")
    for number in range(600):
        own.write(f"data/{number}.txt", "sample")
    copy = "assert not os.system('cp out/last.pt ../far/out/best.pt'); "
    prepare(own, "os.remove('data/7.txt'); assert len(os.listdir('data')) == 599", copy + "save(0, '../far/out/plain')")
    before = tree(project.folder)
    done = own.run("search", prefix=PREFIXES[layer])
    assert "Faster" in done.stdout and "failed" not in done.stderr and done.stderr.count("starting it again") == 2
    assert tree(project.folder) == before | {"code": ANY}  # which now holds tuned/


@layers("namespaces", "docker")
def test_caches_and_writable_folders_are_really_written(project, layer):
    own, home = Project(project.folder / "code"), project.folder / "home"
    start = """
for folder in (torch.hub.get_dir(), os.environ["TORCH_HOME"], os.path.expanduser("~/.cache/x"), "old", "new", "data"):
    os.makedirs(folder, exist_ok=True)
    save(torch.ones(50_000 * (1 + (folder == "data"))), os.path.join(folder, "weights.pt"))
"""
    (home / "torch").mkdir(parents=True)
    (own.folder / "old").mkdir(parents=True)
    prepare(own, start, writable=["old/", "new"])
    found = own.search(prefix=PREFIXES[layer], env={"HOME": str(home), "TORCH_HOME": str(home / "torch")})
    kept = {str(path.parent.relative_to(project.folder)) for path in project.folder.rglob("weights.pt")}
    assert kept == {"home/torch/hub", "home/.cache/x", "code/old", "code/new"}
    assert "writable: [data]" in found["notes"][0]


@layers("namespaces", "docker")
def test_a_project_in_the_temporary_folder_or_in_shared_memory_is_guarded(layer):
    for base in (tempfile.gettempdir(), "/dev/shm"):
        with tempfile.TemporaryDirectory(dir=base) as folder:
            own = Project(Path(folder))
            staged = f"os.path.join(tempfile.gettempdir(), {own.folder.name!r}, 'out/best.pt')"
            before = prepare(own, f"with_moves(); assert os.path.exists({staged}); sys.exit(print('done'))")
            error = own.run("search", "--allow-writes", prefix=PREFIXES[layer], env={"TMPDIR": base}, status=1).stderr
            assert ("files are safe" in error) == (layer == "namespaces" or base != "/dev/shm")
            assert "done" in own.log() and tree(folder) == before and not leftovers(own)


@layers("namespaces")
def test_writes_that_are_thrown_away_never_fill_the_disk(project, layer):
    """In a private namespace, on a disk of 200 MB."""
    (project.folder / "disk").mkdir()
    prepare(project, "for n in range(999): Path(f'{n}.bin').write_bytes(bytes(2**20)); time.sleep(0.005)")
    on_disk = 'mount -t tmpfs -o size=200m none disk && cp train* disk && cd disk && "$@"; du -sm . >&2; exit 1'
    error = project.run("search", prefix=["unshare", "-rm", "sh", "-c", on_disk, "sh"], status=1).stderr
    assert "wrote more than 52 MB that a search throws away" in error and "writable" in error
    assert "No space" not in project.log() + error and error.endswith("1\t.\n")


@layers("namespaces")
def test_a_script_that_saves_much_is_started_again_and_tuned(project, layer):
    (project.folder / "disk").mkdir()
    prepare(project, during="Path(f'{epoch}-{step}.bin').write_bytes(bytes(6 * 2**20))")
    on_disk = 'mount -t tmpfs -o size=200m none disk && cp train* disk && cd disk && "$@"'
    done = project.run("search", prefix=["unshare", "-rm", "sh", "-c", on_disk, "sh"])
    assert "as much as a search throws away" in done.stderr and "Faster" in done.stdout


def test_a_dataset_config_still_writes_its_own_cache(project):
    project.write("data.py", "def make():\n    open('cache', 'w').close()\n    return list(range(99))")
    with project.host("data.py:make") as host:
        assert host.workload.epoch_samples == 99
    assert (project.folder / "cache").exists()
