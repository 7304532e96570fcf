"""Choices: alternatives that the user names under `search.choices`, such as two decoders.

This module parses them, and fills their values into references and commands.
"""

import dataclasses
import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from autotune.config import values
from autotune.config.values import Invalid, under
from autotune.config.yaml_files import AsTyped

Combination = tuple[tuple[str, int], ...]  # each choice's name and the index of its value, unless that is 0

_IN_REFERENCE = re.compile(r"\$\{choice:\s*([^}\s]*)\s*\}")
BASELINE_CHOICES = "the baseline's choices"
_RESERVED_NAMES = ("scratch", "batch_size", "config_dir")
_OPTIONS = ("values", "changes_data", "tolerance")
_MAX_VALUES = 32


@dataclasses.dataclass(frozen=True)
class Choice:
    """The values of one choice, and how far they may change the data."""

    values: tuple[Any, ...]  # the first is the baseline's
    texts: tuple[str | None, ...]  # as they were typed, so that a command gets `off` and `1.10`
    changes_data: bool = False
    tolerance: float = 0.0


def parse_choices(section: object) -> dict[str, Choice]:
    """Parse the `search.choices` section."""
    if isinstance(section, list):
        raise Invalid("needs a name for each list of values, without a dash, as in 'decoder: [pil, opencv]'.")
    choices = {}
    for name, given in values.section(section).items():
        with under(name):
            if name in _OPTIONS:
                raise Invalid("belongs inside a choice, as in 'decoder: {values: [pil, opencv], tolerance: 1}'.")
            if isinstance(given, dict) and given and not any(given.values()) and not given.keys() & set(_OPTIONS):
                raise Invalid("needs square brackets around its values, as in [pil, opencv].")
            if not (name.isidentifier() and name.isascii()) or name in _RESERVED_NAMES:
                raise Invalid(f"needs a name of letters, digits and _, other than {', '.join(_RESERVED_NAMES)}.")
            choices[name] = _choice(given if isinstance(given, dict) else {"values": given})
    return choices


def _choice(given: dict[str, Any]) -> Choice:
    """Validate one entry under `search.choices`."""
    options = values.section(given, _OPTIONS)
    if not isinstance(listed := options.get("values"), list) or not 0 < len(listed) <= _MAX_VALUES:
        raise values.expected(
            f"a list of up to {_MAX_VALUES} values with the one that you use now first, such as [pil, opencv]", listed
        )
    typed = [each if isinstance(each, AsTyped) else AsTyped(each, str(each)) for each in listed]
    for number, (value, text) in enumerate(typed):
        if not isinstance(value, str | int | float | None) or "\0" in text or value != value:  # NaN is not itself
            raise values.expected("text, a number, true, false or null as each value", value)
        if value in [each.value for each in typed[:number]]:
            raise Invalid(f"has {text} twice. Put values in quotes where they differ only as text.")
    with under("changes_data"):
        changes_data = values.flag(options.get("changes_data") or False)
    with under("tolerance"):
        tolerance = values.number(options.get("tolerance") or 0)
    texts = tuple(None if value is None else text for value, text in typed)
    return Choice(tuple(value for value, _ in typed), texts, changes_data, tolerance)


def choice_values(choices: Mapping[str, Choice], combination: Combination) -> dict[str, Any]:
    """Return the value that each choice has in a combination."""
    return {name: choice.values[dict(combination).get(name, 0)] for name, choice in choices.items()}


def choice_texts(choices: Mapping[str, Choice], combination: Combination) -> dict[str, str | None]:
    """Return the typed text of the value that each choice has in a combination."""
    return {name: choice.texts[dict(combination).get(name, 0)] for name, choice in choices.items()}


def as_combination(numbers: Mapping[str, int]) -> Combination:
    """Make a combination from the index of each choice's value."""
    return tuple(sorted((name, number) for name, number in numbers.items() if number))


def combination_of(choices: Mapping[str, Choice], given: Mapping[str, Any]) -> Combination | None:
    """Return the combination with the `given` values, or None if the config does not offer one of them."""
    if any(name not in choices or value not in choices[name].values for name, value in given.items()):
        return None
    return as_combination({name: choices[name].values.index(value) for name, value in given.items()})


def describe_choices(choices: Mapping[str, Choice], combination: Combination) -> str:
    """Describe the values in which a combination differs from the baseline."""
    words = (f"{name}={choices[name].texts[number] or 'null'}" for name, number in combination)
    return ", ".join(words) or BASELINE_CHOICES


def choices_named_in(spec: object) -> list[str]:
    """Return the names of the `${choice:NAME}` placeholders in a reference."""
    return _IN_REFERENCE.findall(repr(spec))


def mistyped_placeholders(words: Sequence[str], names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield what looks like a choice's placeholder in a command but is not one, with that choice's name."""
    found = re.findall(r"(\$?\{(choice:\s*)?(\w+)\})", " ".join(words))
    unused = [name for name in names if (f"{{{name}}}", "", name) not in found]
    for typed, prefix, word in found:
        if prefix or (word in unused and typed.startswith("$")):
            yield typed, word
        elif word not in (*names, *_RESERVED_NAMES) and not typed.startswith("$"):
            yield from ((typed, name) for name in difflib.get_close_matches(word, unused, n=1, cutoff=0.75))


def fill_reference(spec: Any, choices: Mapping[str, Choice], combination: Combination) -> Any:
    """Replace each `${choice:NAME}` in a reference. A placeholder that is a whole value keeps the value's type."""
    if isinstance(spec, list):
        return [fill_reference(item, choices, combination) for item in spec]
    if isinstance(spec, dict):
        return {key: fill_reference(item, choices, combination) for key, item in spec.items()}
    if not isinstance(spec, str):
        return spec
    if whole := _IN_REFERENCE.fullmatch(spec):
        return choice_values(choices, combination)[whole[1]]
    return _IN_REFERENCE.sub(lambda match: choice_texts(choices, combination)[match[1]] or "", spec)


def fill_command(words: Sequence[str], placeholders: Mapping[str, object]) -> list[str]:
    """Replace each `{NAME}` in a command. A word that is only a null placeholder is dropped.

    It takes one pass, so that a value that contains braces is not filled in again.
    """

    def fill(match: re.Match[str]) -> str:
        value = placeholders.get(match[1], match[0])
        return "" if value is None else str(value)

    nulls = {f"{{{name}}}" for name, value in placeholders.items() if value is None}
    return [re.sub(r"\{(\w+)\}", fill, word) for word in words if word not in nulls]
