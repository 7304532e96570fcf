"""Read a YAML file within stated limits, and replace one value in it without touching its comments."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from autotune.config.files import write_atomically
from autotune.config.values import Invalid

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_TEXT = 4 * MAX_BYTES

_TAG = "tag:yaml.org,2002:"
_AS_TYPED = "autotune as typed"


class AsTyped(NamedTuple):
    """A value of a choice together with the text that was typed for it, so that `1.10` can stay `1.10`."""

    value: Any
    text: str


class _Loader(yaml.SafeLoader):
    """PyYAML's safe loader, with a limit on nesting and without YAML 1.1's surprises about numbers and dates."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise Invalid(f"is nested more than {MAX_DEPTH} levels deep.")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_whole(self, node: yaml.ScalarNode) -> int:
        # YAML 1.1 reads 010 as eight, which nobody who pads a number means.
        return int(node.value) if node.value.isdigit() else int(self.construct_yaml_int(node))


def _as_typed(loader: _Loader, node: yaml.SequenceNode) -> list[AsTyped]:
    return [AsTyped(loader.construct_object(each, deep=True), str(each.value)) for each in node.value]


_Loader.add_constructor(_AS_TYPED, _as_typed)
_Loader.add_constructor(_TAG + "int", _Loader.construct_whole)
_Loader.add_constructor(_TAG + "timestamp", _Loader.yaml_constructors[_TAG + "str"])
# YAML 1.1 reads 1e3 as text.
EXPONENT = _TAG + "float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
_Loader.add_implicit_resolver(*EXPONENT)


def read_yaml(path: Path, *, inside: str | None = None) -> Any:
    """Return the file's content, or only what stands under the top-level key `inside` if it has that key."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Invalid(f"cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise Invalid(f"is larger than {MAX_BYTES // 1024} KB.")
    if re.search(rb"^(<{7}|>{7})( |\r?$)", data, re.MULTILINE):
        raise Invalid("has merge conflict markers. Keep one side of the conflict.")
    try:
        loader = _Loader(data)
        node = loader.get_single_node()
        if isinstance(node, yaml.MappingNode) and any(key.value == inside for key, _ in node.value):
            # The other keys belong to the training code, and may use tags that only it knows.
            node.value = [pair for pair in node.value if pair[0].value == inside]
            _check_limits(node, 0, [MAX_VALUES, MAX_TEXT])
            node = node.value[0][1]
        if node is None:
            return None
        _check_limits(node, 0, [MAX_VALUES, MAX_TEXT])
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if key.value == "name" and isinstance(value, yaml.ScalarNode) and value.tag != _TAG + "null":
                value.tag = _TAG + "str"  # `name: 1.10` and `name: no` are names
        _keep_texts(node, ("search", "choices", None))
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise Invalid(f"is not valid YAML: {line}{error.problem}.{_hint(str(error), data)}") from None
    except yaml.YAMLError:
        raise Invalid("is not UTF-8 text. Save it as UTF-8, without control characters.") from None
    except (ValueError, KeyError) as error:
        raise Invalid(f"is not valid YAML: bad value {str(error)[:80]}.") from None


def _keep_texts(node: yaml.Node, path: tuple[str | None, ...]) -> None:
    """Mark the lists under `path` to be read as `AsTyped` values. None in `path` matches any key."""
    for number, (key, value) in enumerate(node.value if isinstance(node, yaml.MappingNode) else ()):
        if path and path[0] not in (None, key.value):
            continue
        if len(path) <= 1 and isinstance(value, yaml.SequenceNode):
            node.value[number] = key, yaml.SequenceNode(_AS_TYPED, value.value)  # a new one, as an alias may share it
        elif path:
            _keep_texts(value, path[1:])


def _hint(problem: str, data: bytes) -> str:
    """Return advice for the usual causes of a syntax error, such as tabs or pasted Markdown."""
    if "\xa0".encode() in data:
        return " The file has non-breaking spaces: type plain ones."
    if "'`'" in problem:
        return " Remove the Markdown backticks."
    if "'\\t'" in problem:
        return " Use spaces, not tabs."
    if "escape" in problem:
        return " Put a path with backslashes in single quotes."
    if "but got '{'" in problem:
        return " Inside {...} or [...], put a value that has ${...} in quotes."
    return ""


def _check_limits(node: yaml.Node, depth: int, allowance: list[int]) -> None:
    """Refuse repeated keys, and aliases that expand too far, before anything is built.

    `allowance` holds how many more values, and how much more text, may follow.
    """
    allowance[0] -= 1
    allowance[1] -= len(node.value) if isinstance(node, yaml.ScalarNode) else 0
    if allowance[1] < 0:
        raise Invalid(f"has more than {MAX_TEXT // 1024} KB of text once its aliases are expanded.")
    if depth > MAX_DEPTH:
        raise Invalid(f"is nested more than {MAX_DEPTH} levels deep once its aliases are expanded.")
    if allowance[0] < 0:
        raise Invalid(f"has more than {MAX_VALUES} values once its aliases are expanded.")
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_limits(item, depth + 1, allowance)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise Invalid(f"line {line}: a key must be plain text. Put values with braces in quotes.")
            if key.tag != _TAG + "merge":
                if key.value in lines:
                    raise Invalid(f"repeated on lines {lines[key.value]} and {line}. Keep one.", key.value)
                lines[key.value] = line
                if key.tag not in (_TAG + "int", _TAG + "float"):  # as in class weights
                    key.tag = _TAG + "str"  # `on:` and `no:` are argument names
            _check_limits(value, depth + 1, allowance)


def replace_value(path: Path, key: str, value: str, *, inside: str) -> None:
    """Set `key` to the text `value`, in place. The key is at the top level, or under the key `inside`."""
    path = path.resolve()  # a link to the file stays one
    data = path.read_bytes()
    encoding = yaml.SafeLoader(data).encoding or "utf-8"
    text = data.decode(encoding)
    top: Any = yaml.compose(text, yaml.SafeLoader)
    pairs = {name.value: (name, node) for name, node in top.value}
    if inside in pairs:
        pairs = {name.value: (name, node) for name, node in pairs[inside][1].value}
    name, node = pairs.get(key, (None, None))
    if not name or not node or node.start_mark.index < name.end_mark.index or text[node.start_mark.index] == "&":
        raise Invalid("is shared through an anchor, so it is not replaced. Edit it yourself.")
    # A list that is written with dashes reaches to the next key, comments included.
    last = node.value[-1] if isinstance(node, yaml.SequenceNode) and not node.flow_style else node
    end = len(text[: last.end_mark.index].rstrip())
    written = yaml.safe_dump(value, default_style='"', allow_unicode=True, width=10**6).strip()
    try:
        write_atomically(path, f"{text[: name.end_mark.index]}: {written}{text[end:]}".encode(encoding))
    except OSError as error:
        raise Invalid(f"was not replaced: {error.strerror}.") from None
