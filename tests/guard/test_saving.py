"""Scripts that save under `autotune search`, with the tree compared before and after.

The guard is in place from a script's first line. So most of these scripts need neither torch nor a loop: they save and
end, and the search ends with the error that they never trained.
"""

import importlib.util
import os
import signal
import tempfile
from pathlib import Path
from unittest.mock import ANY

import pytest
import yaml

from tests.conftest import FEW_KNOBS, HEARS_CTRL_C, Project, wait_until
from tests.guard.layers import PREFIXES, fill, layers, leftovers, tree

HEAD = """
import os, shutil, sqlite3, subprocess, sys, tempfile, time
from pathlib import Path

def write(path, size=5):
    Path(path).write_bytes(bytes(size))
"""
TRAINING = """
import torch
from tests.workloads import Slow
torch.multiprocessing.set_start_method("fork", force=True)  # as the script has no __main__ guard
weight = torch.ones(1, requires_grad=True)
for epoch in range(999):
    for step, batch in enumerate(torch.utils.data.DataLoader(Slow(400, 10), 4)):
        weight.sum().backward()
        time.sleep(0.01)
        if step % 20 == 19:
            {}
"""

ON_A_SMALL_DISK = "mount -t tmpfs -o size=200m none disk && cp train* disk && cd disk && "


def prepare(project, code, command="python train.py --out out", **search):
    """Write the user's files and the script. Returns the tree."""
    fill(project.folder)
    project.write("train.py", f"{HEAD}\n{code}\nprint('all done')")
    project.path.write_text(yaml.safe_dump({"command": command, "search": FEW_KNOBS | search}))
    return tree(project.folder)


def run_to_its_end(project, layer, *flags, **options):
    """Search a script that never trains. Returns what the search said."""
    said = project.run("search", *flags, prefix=PREFIXES[layer], status=1, **options).stderr
    assert "without iterating" in said and "all done" in project.log(), said
    return said


@layers()
def test_every_way_of_saving_works_and_changes_nothing(project, layer):
    ways = ["with_torch", "distributed_checkpoint", "with_libraries", "with_moves", "a_cache_and_its_marker"]
    if importlib.util.find_spec("tokenizers"):
        ways.append("with_hugging_face")
    if layer in ("namespaces", "user"):
        ways.append("natively")
    calls = "\n".join(f"{way}()" for way in [*ways, "starting_afresh"])
    before = prepare(project, f"from tests.guard.ways_to_save import *\n{calls}")
    said = run_to_its_end(project, layer, *["--allow-writes"] if layer == "nothing" else [])
    assert "file guard" not in said and "again" not in said
    assert said.count("Your files are safe") == (layer != "nothing")
    assert said.count("cannot guard your files") == (layer == "nothing")
    assert tree(project.folder) == before and not leftovers(project)


@layers("nothing")
def test_without_the_kernel_a_search_needs_consent(project, layer):
    prepare(project, "")
    error = project.run("search", prefix=PREFIXES[layer], status=2).stderr
    assert "cannot guard" in error and "--allow-writes" in error and not project.log()


@layers("namespaces", "docker", "nothing")
def test_checkpoints_are_neither_changed_nor_removed_nor_left(project, layer):
    ending = signal.SIGINT if layer == "docker" else signal.SIGKILL
    code = """
import torch
torch.multiprocessing.set_sharing_strategy("file_system")
print("shared", torch.ones(9).share_memory_().untyped_storage()._share_filename_cpu_()[1].decode())
open(f"/dev/shm/own-{os.getpid()}", "w").close()
print(f"shared /own-{os.getpid()}\\ntemporary {tempfile.mkdtemp()}")
write(sys.argv[1] + "/last.pt")
os.chmod(sys.argv[1], 0o500)
os.mkdir("shared")
write("shared/last.pt")
os.remove("shared/last.pt")
torch.save(0, "out/last.pt"), torch.save(0, "out/new.pt")
print("saved", flush=True)
time.sleep(200)
"""
    before = prepare(project, code, command="python train.py {scratch}")
    driver = project.start("search", prefix=[*HEARS_CTRL_C, *PREFIXES[layer]])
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
    before = prepare(project, "write('out/last.pt'); shutil.rmtree('out/old'); raise KeyError('typo')")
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
        ("write('out/new.pt'); subprocess.run(['cp', 'out/new.pt', 'out/best.pt'], check=True)", "out/new.pt"),
    ],
)
def test_what_cannot_be_diverted_is_refused_with_the_path_and_the_command(project, layer, action, path):
    before = prepare(project, action)
    error = project.run("search", prefix=PREFIXES[layer], status=1).stderr
    assert f"kept the script from using {path}." in error and "python train.py --out '{scratch}'" in error
    assert tree(project.folder) == before and not project.profiles()


@layers("docker")
def test_a_search_saves_as_it_goes_and_a_refusal_that_the_script_ignores_is_named_in_the_result(project, layer):
    saves = (
        "torch.save(step, 'out/last.pt'); torch.save(step, f'out/new-{step}.pt'); os.system('cp out/plain out/best.pt')"
    )
    before = prepare(project, TRAINING.format(saves))
    found = project.search(prefix=PREFIXES[layer])
    assert found["verdict"] == "faster" and "out/best.pt" in found["notes"][0] and "{scratch}" in found["notes"][0]
    assert tree(project.folder) == before and not leftovers(project)


@layers("user")
def test_folders_outside_the_project_and_large_ones_are_learnt(project, layer):
    own = Project(project.folder / "code")
    fill(project.folder / "far")
    for number in range(600):
        own.write(f"data/{number}.txt", "sample")
    code = """
os.remove("data/7.txt")
assert len(os.listdir("data")) == 599
assert not os.system("cp out/last.pt ../far/out/best.pt")
write("../far/out/plain")
"""
    prepare(own, code)
    before = tree(project.folder)
    assert run_to_its_end(own, layer).count("starting it again") == 2
    assert tree(project.folder) == before | {"code": ANY}  # which now holds .autotune/


@layers("namespaces", "docker")
def test_caches_and_writable_folders_are_really_written(project, layer):
    own, home = Project(project.folder / "code"), project.folder / "home"
    code = """
torch_home = os.environ["TORCH_HOME"]
for folder in (torch_home + "/hub", torch_home, os.path.expanduser("~/.cache/x"), "old", "new", "data"):
    os.makedirs(folder, exist_ok=True)
    write(folder + "/weights.pt", 400_000 if folder == "data" else 200_000)
"""
    (home / "torch").mkdir(parents=True)
    (own.folder / "old").mkdir(parents=True)
    prepare(own, code, writable=["old/", "new"])
    said = run_to_its_end(own, layer, env={"HOME": str(home), "TORCH_HOME": str(home / "torch")})
    kept = {str(path.parent.relative_to(project.folder)) for path in project.folder.rglob("weights.pt")}
    assert kept == {"home/torch/hub", "home/.cache/x", "code/old", "code/new"}
    assert "writable: [data]" in said


@layers("namespaces", "docker")
@pytest.mark.parametrize("base", [tempfile.gettempdir(), "/dev/shm"])
def test_a_project_in_the_temporary_folder_or_in_shared_memory_is_guarded(layer, base):
    with tempfile.TemporaryDirectory(dir=base) as folder:
        own = Project(Path(folder))
        staged = f"os.path.join(tempfile.gettempdir(), {own.folder.name!r}, 'out/best.pt')"
        before = prepare(
            own, f"os.rename('out/best.pt', 'out/backup.pt'); write('out/best.pt'); assert os.path.exists({staged})"
        )
        variables = {"TMPDIR": base, "TORCHINDUCTOR_CACHE_DIR": tempfile.gettempdir() + "/torchinductor"}
        assert "files are safe" in run_to_its_end(own, layer, env=variables)
        assert tree(folder) == before and not leftovers(own)


@layers("namespaces", "docker")
def test_other_programs_cannot_change_data_that_is_staged_in_shared_memory(project, layer):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as staged:
        fill(Path(staged))
        before = tree(staged)
        code = f"""
os.system("cd {staged}/out; cat best.pt; echo spoilt > last.pt; rm best.pt; mv plain moved; touch new; rm -r old")
import ctypes
descriptor = ctypes.CDLL(None).memfd_create(b"a pooled buffer", 0)  # conda's os module lacks it
os.open(f"/proc/self/fd/{{descriptor}}", os.O_RDWR | os.O_NOCTTY)
"""
        prepare(project, code)
        said = run_to_its_end(project, layer)
        assert "files are safe" in said and "memfd" not in said
        assert "precious" in project.log() and tree(staged) == before


@layers("namespaces")
def test_writes_that_are_thrown_away_never_fill_the_disk(project, layer):
    (project.folder / "disk").mkdir()
    prepare(project, "for n in range(999): write(f'{n}.bin', 2**20); time.sleep(0.005)")
    prefix = ["unshare", "-rm", "sh", "-c", f'{ON_A_SMALL_DISK}"$@"; du -sm . >&2; exit 1', "sh"]
    error = project.run("search", prefix=prefix, status=1).stderr
    assert "wrote more than 52 MB that a search throws away" in error and "writable" in error
    assert "No space" not in project.log() + error and error.endswith("1\t.\n")


@layers("namespaces")
def test_a_script_that_saves_much_is_started_again_and_tuned(project, layer):
    (project.folder / "disk").mkdir()
    prepare(project, TRAINING.format("write(f'{epoch}-{step}.bin', 5 * 2**20)"), boost=False)
    done = project.run("search", prefix=["unshare", "-rm", "sh", "-c", f'{ON_A_SMALL_DISK}"$@"', "sh"])
    assert "as much as a search throws away" in done.stderr and "Faster" in done.stdout
