"""Turn the config's references, such as `data.py:make_dataset`, into objects."""

import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from autotune.config import by_path
from autotune.config.errors import suggest
from autotune.config.values import Invalid, expected, under

_REFERENCE = re.compile(r"(.+\.py|[\w.]+|.*\$\{.+\}.*):[^\W\d][\w.]*|[^\W\d]\w*(\.\w+)+|.*\$\{.+\}[\w.]*")


def expand(value: Any, folder: Path) -> Any:
    """Fill in `${config_dir}`, `${env:NAME}` and a leading `~` in text."""
    if not isinstance(value, str):
        return value

    def fill(match: re.Match[str]) -> str:
        if not match[1]:
            return str(folder)
        if match[1] not in os.environ:
            raise Invalid(f"the environment variable {match[1]} is not set.")
        return os.environ[match[1]]

    return os.path.expanduser(re.sub(r"\$\{(?:config_dir|env:\s*([^}\s]+)\s*)\}", fill, value))


def check_form(spec: object) -> None:
    """Raise `Invalid` unless `spec` is written like a reference."""
    if isinstance(spec, dict) and "_target_" not in spec:
        raise Invalid("a reference with arguments needs a '_target_' key, such as _target_: data.py:make.")
    target = spec["_target_"] if isinstance(spec, dict) else spec
    if not isinstance(target, str) or not _REFERENCE.fullmatch(target) or target.endswith(".py"):
        raise expected("a reference such as data.py:name or package.module:name", target)


def targets(spec: object) -> Iterator[Any]:
    """Yield every `_target_` in a value, at any depth."""
    if isinstance(spec, dict) and "_target_" in spec:
        yield spec["_target_"]
    if isinstance(spec, dict | list):
        for item in spec.values() if isinstance(spec, dict) else spec:
            yield from targets(item)


def check_exists(reference: str, folder: Path) -> None:
    """Raise `Invalid` if a reference names a missing file or function. None of the user's code runs."""
    where, _, name = expand(reference, folder).rpartition(":")
    if where.endswith(".py"):
        source = _file(where, folder).read_text("utf-8", errors="replace")
        first = name.split(".")[0]
        if not re.search(rf"\b{re.escape(first)}\b|import\s+\*|^def __getattr__", source, re.MULTILINE):
            defined = re.findall(r"^(?:def|class)\s+(\w+)", source, re.MULTILINE)
            raise Invalid(f"{where} has no '{first}'. {suggest(first, defined)}")


def import_reference(reference: str, folder: Path) -> Any:
    """Import and return the object that a reference names."""
    reference = expand(reference, folder)
    where, _, name = reference.rpartition(":")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    found: Any
    if where.endswith(".py"):
        found = _import_file(_file(where, folder))
    elif where:
        found = _import(where)
    else:
        where, _, name = reference.partition(".")
        found = _import(where)
    for part in name.split("."):
        is_in_package = not hasattr(found, part) and hasattr(found, "__path__")
        if is_in_package and importlib.util.find_spec(submodule := f"{found.__name__}.{part}"):
            _import(submodule)
        if not hasattr(found, part):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise Invalid(f"{where} has no '{part}'. {suggest(part, public)[:200]}")
        found = getattr(found, part)
    return found


def instantiate(spec: Any, folder: Path, dataset: Any = None) -> Any:
    """Build a value in Hydra's convention. A target with a `dataset` or `data_source` parameter gets `dataset`."""
    if isinstance(spec, list):
        return [instantiate(item, folder, dataset) for item in spec]
    if not isinstance(spec, dict):
        return expand(spec, folder)
    arguments = {}
    for key, value in spec.items():
        with under(str(key)):
            arguments[key] = instantiate(value, folder, dataset)
    if "_target_" not in arguments:
        return arguments
    name = arguments.pop("_target_")
    target, positional = import_reference(name, folder), arguments.pop("_args_", [])
    if arguments.pop("_partial_", False):
        return functools.partial(target, *positional, **arguments)
    if not callable(target) and not arguments:
        return target
    try:
        signature = inspect.signature(target)
    except ValueError:  # built-ins have none
        return target(*positional, **arguments)
    except TypeError:
        raise Invalid(f"{name} is not a function or a class.") from None
    try:
        given = signature.bind_partial(*positional, **arguments).arguments
        for parameter in ("dataset", "data_source"):
            if dataset is not None and parameter in signature.parameters and parameter not in given:
                arguments[parameter] = dataset
        signature.bind(*positional, **arguments)
    except TypeError as error:
        names = list(signature.parameters)
        advice = f" Give arguments as in {{_target_: {name}, {names[0]}: ...}}." if names else ""
        if names[:1] == ["batch"]:
            advice = " Name a function that returns this one, as in: def make_step(): return step"
        raise Invalid(f"{name} cannot be called: {error}. It takes ({', '.join(names)}).{advice}") from None
    return target(*positional, **arguments)


def _file(where: str, folder: Path) -> Path:
    """Return the absolute path of a Python file that a reference names, or suggest a similar one."""
    path = folder / where
    if not path.is_file():
        nearby = suggest(path.name, [file.name for file in path.parent.glob("*.py")])
        raise Invalid(f"there is no file {where}; paths start in the config's folder. {nearby}".strip())
    return path.resolve()


def _import(name: str) -> ModuleType:
    """Import a module that a reference names. If it is missing, blame the config."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports fails
        raise Invalid(f"there is no module '{name}'. Install it, or name a file as in data.py:name.") from None


def _import_file(path: Path) -> ModuleType:
    """Import a Python file under its own name, with its folder on the path, so that spawned workers find it too."""
    if str(path.parent) not in sys.path[:1]:
        sys.path.insert(0, str(path.parent))
    unique = by_path.module_name(path)
    for name in ("__main__", path.stem, unique):
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and Path(file).resolve() == path:
            return sys.modules[name]
    name = unique if path.stem in sys.modules or "." in path.stem else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
