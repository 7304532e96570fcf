import pytest

from autotune.cli.init import save_command
from autotune.config.errors import ConfigError
from autotune.config.train_config import load_config

NEW = ["python", "new.py", "--note", 'a: "b" # c\n']


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        "# first\ncommand: python old.py  # beside\nsearch: {budget: 9s}  # last\n",
        "# first\ncommand: >\n  python\n  old.py\n# beside\nsearch: {budget: 9s}  # last\n",
        "# first\ncommand:\n- python\n- old.py\n# beside\nsearch: {budget: 9s}  # last\n",
        "# first\n{command: [python, old.py],  # beside\n search: {budget: 9s}}  # last\n",
        "command: !own x  # first\nautotune:\n  search: {budget: 9s}  # beside\n  command: python old.py  # last",
    ],
)
def test_only_the_command_is_replaced(project, text, ending, encoding):
    project.path.write_bytes(text.replace("\n", ending).encode(encoding))
    assert "It was: python old.py" in save_command(project.path, NEW, replace=True)
    config, after = load_config(project.path), project.path.read_bytes().decode(encoding)
    assert (config.command, config.budget) == (NEW, 9)
    assert all(f"# {place}" in after for place in ("first", "beside", "last")) and "old.py" not in after


@pytest.mark.parametrize(
    ("text", "replace", "advice"),
    [
        ("command: python old.py", False, "Add --replace"),
        ("dataset: data.py:make", True, "name a new config"),
        ("x-own: &own python old.py\ncommand: *own", True, "anchor"),
        ("command: &own python old.py\nx-own: *own", True, "anchor"),
        ("x-own: &own {command: python old.py}\n<<: *own", True, "anchor"),
    ],
)
def test_what_is_not_replaced_stays_whole(project, text, replace, advice):
    project.path.write_text(text)
    with pytest.raises(ConfigError, match=advice):
        save_command(project.path, NEW, replace=replace)
    assert project.path.read_text() == text


def test_the_flag_replaces_a_saved_command_and_needs_a_new_one(project):
    project.run("search", "--dry-run", "--", "python", "old.py")
    assert "needs the new command" in project.run("search", "--replace", status=2).stderr
    project.run("search", "--dry-run", "--replace", "--", *NEW)
    assert load_config(project.path).command == NEW
