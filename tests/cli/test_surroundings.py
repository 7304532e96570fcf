"""Odd file names, full disks, narrow locales and readers that leave."""

import os

from tests.conftest import FEW_KNOBS, linux_only
from tests.guard.layers import layers

pytestmark = linux_only
QUICK = FEW_KNOBS | {"num_workers": [0, 2]}
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
ODD = os.fsdecode(b"caf\xe9")


def on_a_full_disk(then):
    """A prefix that mounts one on `full`, in a private namespace."""
    os.mkdir("full")
    fill = "mount -t tmpfs -o size=64k none full; cat /dev/zero > full/zeros 2> /dev/null"
    return ["unshare", "-rm", "sh", "-c", f"{fill}; {then}", "sh"]


def search_unread(project, redirection, prefix=(), **options):
    """Search with output that nobody reads. The search must go on all the same."""
    done = project.run("search", prefix=[*prefix, "bash", "-o", "pipefail", "-c", redirection, "bash"], **options)
    assert "Error" not in done.stderr and "verdict: faster" in project.profiles()[0].read_text()


def test_a_project_whose_folder_name_is_not_utf8_is_tuned_and_reported(project):
    own = type(project)(project.folder / ODD)
    own.folder.mkdir()
    own.configure(search=QUICK)
    search_unread(own, '"$@" | true')
    own.run("report", "-o", "page.html")
    assert "Faster" in (own.folder / "page.html").read_text()


def test_an_error_about_a_name_that_is_not_utf8_is_shown(project):
    code = "import os\nclass Data:\n  def __len__(s): return 99\n"
    code += "  def __getitem__(s, i): raise OSError(os.listdir('d')[0])"
    project.write("data.py", code)
    project.write(f"d/{ODD}.jpg", "")
    project.configure("data.py:Data", search=QUICK)
    error = project.run("search", status=1).stderr
    assert r"OSError: caf\udce9.jpg" in error and "Unicode" not in error and "pydantic" not in error


def test_a_name_that_the_locale_cannot_encode_gives_the_same_folder(project):
    project.configure(name="Zo\u00eb", search=QUICK)
    search_unread(project, '"$@" 2>&1 | true', env=ASCII)
    assert os.listdir(b"tuned") == ["Zo\u00eb".encode()]
    project.run("check", env=ASCII)


def test_a_temporary_folder_too_long_for_sockets_is_passed_over(project):
    (temporary := project.folder / ("long" * 40)).mkdir()
    loader = "torch.utils.data.DataLoader(torch.ones(9), num_workers=1, multiprocessing_context='fork')"
    project.write("train.py", f"import torch\nprint(len(list({loader})))\n1 / 0")
    project.configure(command="python train.py")
    project.run("search", "--allow-writes", env={"TMPDIR": str(temporary)}, status=1)
    assert project.log().startswith("9\n") and not list(temporary.glob("autotune*"))


@layers("namespaces")
def test_a_full_temporary_folder_is_passed_over(project, layer):
    project.configure(search=QUICK)
    search_unread(project, '"$@" >&-', on_a_full_disk('TMPDIR=$PWD/full "$@"'))


@layers("namespaces")
def test_init_on_a_full_disk_says_so_and_leaves_no_file(project, layer):
    done = project.run("init", prefix=on_a_full_disk('cd full; "$@"; echo $? *'))
    assert done.stdout == "2 zeros\n" and "No space left" in done.stderr and "Traceback" not in done.stderr
