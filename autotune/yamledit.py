"""Change one value in a YAML file, and leave its comments and layout as they are."""

from pathlib import Path
from typing import Any

import yaml

from autotune.files import write_atomically
from autotune.values import Invalid


def replace_value(path: Path, key: str, value: str, *, inside: str) -> None:
    """`key` stands at the top level, or under the key `inside`."""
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
