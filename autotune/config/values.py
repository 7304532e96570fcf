"""Parse values as people type them, such as `yes` or `1h 30m`. Each function raises `Invalid` for a bad one."""

import contextlib
import dataclasses
import math
import os
import re
import reprlib
import types
import typing
from collections.abc import Collection, Iterator
from typing import Any

from autotune.config.errors import suggest

_FLAGS = {"true": True, "yes": True, "on": True, "y": True, "1": True}
_FLAGS |= {"false": False, "no": False, "off": False, "n": False, "0": False}
_TIME_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


class Invalid(Exception):
    """A bad value, with the key that it stands under. The code that opened the file adds the file's name."""

    def __init__(self, problem: str, key: str = "") -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.problem, self.key = problem, key


@contextlib.contextmanager
def under(key: str) -> Iterator[None]:
    """Prefix `key` to the key of any `Invalid` that the block raises."""
    try:
        yield
    except Invalid as error:
        raise Invalid(error.problem, f"{key}.{error.key}" if error.key else key) from None


def expected(what: str, value: object) -> Invalid:
    """Make the error for a value that is not `what`."""
    return Invalid(f"expected {what}, got {'nothing' if value is None else reprlib.repr(value)}.")


def number(value: object, what: str = "a number, 0 or more") -> float:
    """Parse a finite number that is not negative."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            if 0 <= float(value) < math.inf:
                return float(value)
    raise expected(what, value)


def whole(value: object, least: int = 0) -> int:
    """Parse an integer that is at least `least`."""
    what = f"a whole number, {least} or more"
    parsed = number(value, what)
    if not parsed.is_integer() or parsed < least:
        raise expected(what, value)
    return int(parsed)


def flag(value: object) -> bool:
    """Parse true or false, in any of their usual spellings."""
    try:
        return _FLAGS[str(value).strip().lower()]
    except KeyError:
        raise expected("true or false", value) from None


def duration(value: object) -> float:
    """Parse seconds from a number, or from text such as `90s`, `2m` or `1h 30m`."""
    what = "a time such as 90s, 2m or 1h"
    written = str(value).strip().lower()
    if re.fullmatch(f"(?:{_TIME_PART})+", written):
        seconds = sum(
            float(amount) * (0.001 if unit == "ms" else {"h": 3600, "m": 60, "s": 1}[unit[0]])
            for amount, unit in re.findall(_TIME_PART, written)
        )
    else:
        seconds = number(value, what)
    if not seconds:
        raise expected(what, value)
    return seconds


def share_or_size(value: object) -> float:
    """Parse text such as `50%` into a share of at most 1, or text such as `40GB` into bytes."""
    written = str(value).strip().lower()
    if found := re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:%|([kmgt])(?:i?b)?)", written):
        amount = float(found[1])
        if not found[2] and 0 < amount <= 100:
            return amount / 100
        if found[2] and 2**10 <= (size := amount * 2.0 ** (10 + 10 * "kmgt".index(found[2]))) < 2**62:
            return size
    raise expected("a share of the free memory such as 50%, or a size such as 40GB", value)


def text(value: object) -> str:
    """Parse text that is not blank. A number counts as text."""
    if isinstance(value, str | int | float) and not isinstance(value, bool) and str(value).strip():
        return str(value).strip()
    raise expected("text", value)


def for_system(name: str) -> str:
    """Make a file name or an argument usable in any locale. In an ASCII locale it gets UTF-8's bytes."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return os.fsdecode(name.encode(errors="surrogateescape"))
    return name


def texts(value: object) -> list[str]:
    """Parse a list of texts. A single one needs no brackets."""
    return [text(each) for each in (value if isinstance(value, list) else [] if value is None else [value])]


def section(value: object, known: Collection[str] | None = None) -> dict[str, Any]:
    """Parse a mapping that has only `known` keys. An empty section is an empty mapping."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise expected("indented 'key: value' lines (with a space after the colon)", value)
    for key in value:
        if known is not None and key not in known:
            raise Invalid(f"unknown key. {suggest(key, known)}", str(key))
    return {str(key): item for key, item in value.items()}


def typed(kind: Any, value: object) -> Any:
    """Parse `value` as the type annotation `kind`.

    A dataclass is read from a mapping, and keys that it has no field for are ignored. Profiles are read with this and
    not with pydantic, so that training need not import pydantic.
    """
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else typed(parts[0], value)
    if origin is tuple:
        if not isinstance(value, list) or (... not in parts and len(value) != len(parts)):
            raise expected("a list" if ... in parts else f"a list of {len(parts)}", value)
        return tuple(typed(parts[0], item) for item in value)
    if origin is dict:
        return section(value)
    if not dataclasses.is_dataclass(kind):
        parsers: dict[type, Any] = {int: whole, float: number, str: text, bool: flag}
        return parsers[kind](value)
    given, hints, fields = section(value), typing.get_type_hints(kind), {}
    for field in dataclasses.fields(kind):
        with under(field.name):
            if given.get(field.name) is not None or type(None) in typing.get_args(hints[field.name]):
                fields[field.name] = typed(hints[field.name], given.get(field.name))
            elif field.default is dataclasses.MISSING:
                raise Invalid("is missing.")
    return typing.cast(Any, kind)(**fields)
