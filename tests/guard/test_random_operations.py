import json
import os
import subprocess
import sys

from tests.conftest import Project
from tests.guard import play
from tests.guard.layers import PREFIXES, layers, leftovers, tree

SEQUENCES = int(os.environ.get("SEQUENCES", 60))


def results(output):
    return json.loads(output.partition("played")[2].splitlines()[0])


@layers()
def test_a_script_sees_what_it_would_unguarded_and_the_original_never_changes(project, layer):
    plain, guarded = project.folder / "plain", Project(project.folder / "guarded")
    for folder in (plain, guarded.folder):
        for seed in range(SEQUENCES):
            play.fill(folder / str(seed))
    command = [sys.executable, play.__file__, str(SEQUENCES)]
    guarded.configure(command=command)
    before = tree(guarded.folder)
    expected = results(subprocess.check_output(command, cwd=plain, text=True))
    error = guarded.run("search", "--allow-writes", prefix=PREFIXES[layer], status=1).stderr
    assert "without iterating" in error
    assert tree(guarded.folder) == before and not leftovers(guarded)
    refusals, differences = 0, []
    for wanted, seen in zip(expected, results(guarded.log()), strict=True):
        for step, (right, got) in enumerate(zip(wanted, seen, strict=True)):
            if got[-1] == "refused" != right[-1]:  # from here on the two trees differ
                assert got[0] == "chmod" and layer in ("docker", "nothing"), seen[: step + 1]
                refusals += 1
                break
            if got != right:
                differences.append((right, [each for each in seen[:step] if each[-1] != "no such path"], got))
                break
    assert not differences, "\n".join(map(str, differences))
    assert refusals < SEQUENCES / 3
