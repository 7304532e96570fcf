"""Lists the public names of the installed autotune. `python tests/interface.py` prints a release's `interface.txt`."""

import dataclasses
import inspect

import typer.main

import autotune
from autotune.cli.app import app


def interface():
    for name in autotune.__all__:
        yield name
        value = getattr(autotune, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
        elif callable(value):
            for place, each in enumerate(inspect.signature(value).parameters.values()):
                yield f"{name}({each.name}=)" if each.kind is each.KEYWORD_ONLY else f"{name}({place}: {each.name})"
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{part}" for part in dir(value) if not part.startswith("_"))
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"autotune {name} {flag}" for each in command.params for flag in each.opts + each.secondary_opts)


if __name__ == "__main__":
    print(*interface(), sep="\n")
