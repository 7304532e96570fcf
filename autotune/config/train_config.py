"""Find, read and validate the user's config. Nothing here imports torch or runs user code."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from autotune.config import references, values
from autotune.config.choices import (
    Choice,
    Combination,
    choices_named_in,
    fill_reference,
    mistyped_placeholders,
    parse_choices,
)
from autotune.config.errors import ConfigError
from autotune.config.files import display_path
from autotune.config.knobs import BOOSTS, CACHE_FILES, CACHE_OFF, DEFAULT_CACHE_LIMIT, KNOBS, WORKER_ARGUMENTS
from autotune.config.settings import parse_cache, parse_knob
from autotune.config.values import Invalid, under
from autotune.config.yaml_files import read_yaml

DEFAULT_NAME = "train_cfg.yaml"
ConfigPath = str | os.PathLike[str] | None  # None is $AUTOTUNE_CONFIG, or else the default name
HASH_VERSION = 1

_WORKLOAD_KEYS = ("dataset", "step", "command", "count_samples", "train_loader")
_FUNCTION_ARGUMENTS = ("collate_fn", "worker_init_fn")
_OBJECT_ARGUMENTS = ("sampler", "batch_sampler", "generator")
_REFERENCE_ARGUMENTS = (*_FUNCTION_ARGUMENTS, *_OBJECT_ARGUMENTS, "_target_")
_SIMPLE_ARGUMENTS: dict[str, Callable[[Any], Any]] = {
    "shuffle": values.flag,
    "drop_last": values.flag,
    "in_order": values.flag,
    "timeout": values.number,
    "multiprocessing_context": values.text,
    "pin_memory_device": str,
}
_SEARCH_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "budget": values.duration,
    "timeout": values.duration,
    "gpu_busy_weight": values.number,
    "allow_writes": values.flag,
    "writable": values.texts,
    "trust_stream": values.flag,
    "exact": values.flag,
    "choices": parse_choices,
    "boost": lambda value: _is_auto(value) or values.flag(value),
    "cache": parse_cache,
    "cache_limit": values.share_or_size,
}
_OPT_IN_BOOSTS = tuple(name for name, row in BOOSTS.items() if row.on_request)


@dataclasses.dataclass(frozen=True)
class Config:
    """A valid config. References and commands are still unexpanded text."""

    path: Path
    name: str
    baseline: dict[str, Any]  # the knobs under `loader:`
    arguments: dict[str, Any]  # the rest of `loader:`
    loader_target: str | None
    candidates: dict[str, tuple[Any, ...] | None]  # the knobs under `search:`; None is `auto`
    hashes: dict[str, str]  # one for each workload key, so that a stale profile can name what changed
    dataset: Any = None
    step: Any = None
    command: list[str] | None = None
    count_samples: Any = None
    train_loader: str | None = None
    budget: float = 600.0
    timeout: float | None = None
    gpu_busy_weight: float = 0.1
    allow_writes: bool = False
    writable: tuple[str, ...] = ()  # absolute paths
    trust_stream: bool = False
    exact: bool = False
    boost: bool = True
    cache: str | None = None  # off, files or all. None is `files`, unless a profile has `all`
    cache_limit: float = DEFAULT_CACHE_LIMIT
    named_boosts: dict[str, tuple[int, ...] | None] = dataclasses.field(default_factory=dict)  # None is `auto`
    choices: dict[str, Choice] = dataclasses.field(default_factory=dict)
    combination: Combination = ()  # the values of the choices that `build` fills in

    def with_choices(self, combination: Combination) -> "Config":
        """Return a copy that builds its references with another combination of the choices."""
        return dataclasses.replace(self, combination=combination)

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def display_path(self) -> str:
        return display_path(self.path)

    @property
    def fixed(self) -> dict[str, Any]:
        """The knobs that have one value under `search:`."""
        return {knob: listed[0] for knob, listed in self.candidates.items() if listed and len(listed) == 1}

    @property
    def listed(self) -> tuple[str, ...]:
        """The knobs that have one or more values under `search:`."""
        return tuple(filter(self.candidates.get, self.candidates))

    def as_exact(self) -> "Config":
        """Return a copy that allows only what leaves every batch and every random number as they are."""
        fixed: dict[str, tuple[Any, ...] | None] = {knob: (value,) for knob, value in self.fixed.items()}
        return dataclasses.replace(self, exact=True, candidates=fixed, named_boosts={})

    def with_flags(self, *, exact: bool, cache: str | None) -> "Config":
        """Return a copy with `--exact` and `--cache` applied."""
        config = dataclasses.replace(self, cache=cache or self.cache)
        return config.as_exact() if exact else config

    @property
    def allowed_boosts(self) -> dict[str, tuple[Any, ...] | None]:
        """The boosts that a search may try and training may use, each with the values that are listed for it."""
        allowed: dict[str, Any] = dict.fromkeys(name for name in BOOSTS if name not in _OPT_IN_BOOSTS)
        allowed["cache"] = (self.cache or CACHE_FILES,)
        if self.cache == CACHE_OFF:
            del allowed["cache"]
        return allowed | self.named_boosts if self.boost else {}

    @property
    def step_kind(self) -> str:
        """`real`, `sleep` if a sleep stands in for the step, or `none` if there is no step."""
        if isinstance(self.step, float):
            return "sleep"
        return "real" if self.step or self.command else "none"

    def has_placeholder(self, name: str) -> bool:
        """Whether the command contains `{name}`."""
        return any(f"{{{name}}}" in word for word in self.command or ())

    @contextlib.contextmanager
    def blame(self, key: str) -> Iterator[None]:
        """Turn an `Invalid` from the block into a `ConfigError` that names this file and `key`."""
        with _as_config_error(self.path), under(key):
            yield

    def build(self, key: str, spec: Any, dataset: Any = None, *, call: bool = True) -> Any:
        """Build the object for a reference. With `call=False`, a bare reference gives the function itself."""
        spec = fill_reference(spec, self.choices, self.combination)
        with self.blame(key):
            if isinstance(spec, str) and not call:
                return references.import_reference(spec, self.folder)
            spec = {"_target_": spec} if isinstance(spec, str) else spec
            return references.instantiate(spec, self.folder, dataset)

    def build_arguments(self, dataset: Any, without: set[str]) -> dict[str, Any]:
        """Build the loader's arguments that are not knobs, such as its sampler, except those in `without`."""
        built = {}
        for name, spec in self.arguments.items():
            if name in without:
                continue
            if name in _FUNCTION_ARGUMENTS + _OBJECT_ARGUMENTS:
                built[name] = self.build(f"loader.{name}", spec, dataset, call=name in _OBJECT_ARGUMENTS)
            else:
                with self.blame(f"loader.{name}"):
                    spec = fill_reference(spec, self.choices, self.combination)
                    built[name] = references.instantiate(spec, self.folder, dataset)
        return built

    @property
    def specs(self) -> dict[str, Any]:
        """All references in the config, by key."""
        specs = {"dataset": self.dataset, "step": self.step, "count_samples": self.count_samples}
        specs |= {"loader._target_": self.loader_target}
        return specs | {f"loader.{name}": spec for name, spec in self.arguments.items()}

    def warnings(self) -> Iterator[str]:
        """Yield a message for each thing that is allowed but is probably a mistake."""
        for name, choice in self.choices.items():
            if len(choice.values) == 1:
                yield f"The choice '{name}' has one value, {choice.texts[0]!r}. Put commas between values."
            elif not (self.has_placeholder(name) or name in choices_named_in(self.specs)):
                yield f"No reference or command names the choice '{name}'. Only tuned_settings().choices will have it."

    def check_references(self) -> None:
        """Find missing files, functions and variables before any process starts."""
        bare = {*_WORKLOAD_KEYS, *(f"loader.{name}" for name in _REFERENCE_ARGUMENTS)}
        for key, spec in fill_reference(self.specs, self.choices, self.combination).items():
            with self.blame(key):
                references.expand(json.dumps(spec, default=str), self.folder)
                for target in [spec] if isinstance(spec, str) and key in bare else references.targets(spec):
                    references.check_form(target)
                    references.check_exists(target, self.folder)


def find_config(given: ConfigPath) -> Path:
    """Return the config's path: the `given` one, `$AUTOTUNE_CONFIG`, or the default name here or by the script."""
    if named := given or os.environ.get("AUTOTUNE_CONFIG"):
        places = [Path(named).expanduser()]
    else:
        script = getattr(sys.modules.get("__main__"), "__file__", None) or DEFAULT_NAME
        places = [Path(DEFAULT_NAME), Path(script).with_name(DEFAULT_NAME)]
    for place in places:
        if (place / DEFAULT_NAME).is_file():
            place /= DEFAULT_NAME
        if place.exists():
            return Path(os.path.abspath(place))
    raise ConfigError(f"{places[0]}: no such config. Check the path, or write one with: autotune init")


def load_config(given: ConfigPath) -> Config:
    """Find, read and validate a config. Raises ConfigError if it is missing or bad."""
    path = find_config(given)
    with _as_config_error(path):
        config = _parse(path, read_yaml(path, inside="autotune"))
        _check_combinations(config)
    return _with_environment(config.as_exact() if config.exact else config)


def blank_config(path: Path) -> Config:
    """Return the config that an empty file at `path` would give."""
    return _with_environment(_parse(path, {}))


def config_or_blank(path: Path) -> Config:
    """Load the config at `path`, or return a blank one. Live and watched runs need no config."""
    return load_config(path) if path.exists() else blank_config(path)


def optional_config(given: ConfigPath) -> Config:
    """Like `load_config`, but a missing config is an error only if the user named it."""
    try:
        path = find_config(given)
    except ConfigError:
        if given or os.environ.get("AUTOTUNE_CONFIG"):
            raise
        path = Path.cwd() / DEFAULT_NAME
    return config_or_blank(path)


def _with_environment(config: Config) -> Config:
    """Apply `$AUTOTUNE_BOOST`."""
    try:
        return dataclasses.replace(config, boost=values.flag(os.environ.get("AUTOTUNE_BOOST") or True) and config.boost)
    except Invalid as error:
        raise ConfigError(f"$AUTOTUNE_BOOST: {error}") from None


@contextlib.contextmanager
def _as_config_error(path: Path) -> Iterator[None]:
    try:
        yield
    except Invalid as error:
        raise ConfigError(f"{display_path(path)}: {error}") from None


def _parse(path: Path, document: Any) -> Config:
    """Validate the YAML document of the config at `path`."""
    # A key that starts so holds anchors, as in Compose and GitLab files.
    top = {key: value for key, value in values.section(document).items() if not key.startswith(("x-", ".", "_"))}
    for key in top:
        if key in (*KNOBS, *_SIMPLE_ARGUMENTS, *_SEARCH_OPTIONS, *_OPT_IN_BOOSTS):
            raise Invalid(
                f"belongs under '{'loader' if key in (*KNOBS, *_SIMPLE_ARGUMENTS) else 'search'}:'. Indent it there.",
                key,
            )
    try:
        values.section(top, (*_WORKLOAD_KEYS, "name", "loader", "search"))
    except Invalid as error:
        aside = " Beside other keys, put autotune's under one 'autotune:' key."
        raise Invalid(error.problem + aside, error.key) from None
    parsers = {"step": _step, "command": _command, "train_loader": values.text}
    workload = {}
    for key in _WORKLOAD_KEYS:
        if top.get(key) is not None:
            with under(key):
                workload[key] = parsers.get(key, _reference)(top[key])
    with under("name"):
        name = _name(path.stem if top.get("name") is None else top["name"])
    with under("loader"):
        loader = _loader(top.get("loader"))
        hashed = workload | {f"loader.{key}": value for key, value in loader.items()}
        baseline = {}
        for knob in KNOBS:
            if knob in loader:
                with under(knob):
                    baseline[knob] = parse_knob(knob, references.expand(loader.pop(knob), path.parent))
    candidates = {}
    options: dict[str, Any] = {}
    with under("search"):
        for key, value in values.section(top.get("search"), (*KNOBS, *_SEARCH_OPTIONS, *_OPT_IN_BOOSTS)).items():
            with under(key):
                if key in KNOBS:
                    candidates[key] = _candidates(key, value, path.parent)
                elif key in _OPT_IN_BOOSTS:
                    if value not in (None, False):
                        options.setdefault("named_boosts", {})[key] = _candidates(key, value, path.parent)
                elif key == "writable":
                    listed = (values.for_system(references.expand(each, path.parent)) for each in values.texts(value))
                    options[key] = tuple(os.path.abspath(os.path.join(path.parent, each)) for each in listed)
                elif value is not None:
                    options[key] = _SEARCH_OPTIONS[key](references.expand(value, path.parent))
    if options.get("choices"):
        hashed["search.choices"] = {name: vars(choice) for name, choice in options["choices"].items()}
    target = loader.pop("_target_", None)
    hashes = {key: _hash(value) for key, value in sorted(hashed.items())}
    return Config(path, name, baseline, loader, target, candidates, hashes, **workload, **options)


def _hash(value: object) -> str:
    """Return the short hash of a config's value that a profile stores, to tell when it is stale."""
    plain = json.loads(json.dumps(value, default=lambda other: sorted(map(str, other))))  # all keys as text
    written = json.dumps(plain, sort_keys=True)
    return "h" + hashlib.sha256(written.encode()).hexdigest()[:11]  # the letter keeps it text in YAML


def _name(value: object) -> str:
    """Validate the `name` key, which becomes a folder's name."""
    name = values.for_system(values.text(value))
    if re.search(r'[/\\:*?"<>|\x00-\x1f]', name) or name.startswith(".") or len(os.fsencode(name)) > 200:
        raise values.expected("a plain folder name, without slashes or a leading dot", name)
    return name


def _reference(spec: Any) -> Any:
    """Validate the form of a reference to the user's code, without importing it."""
    spec = spec.strip() if isinstance(spec, str) else spec
    references.check_form(spec)
    return spec


def _step(spec: Any) -> Any:
    """Validate the `step` key: a reference, or the milliseconds under `sleep_ms`."""
    if isinstance(spec, dict) and "_target_" not in spec:
        milliseconds = values.section(spec, ("sleep_ms", "_target_")).get("sleep_ms")
        with under("sleep_ms"):
            return values.number(milliseconds)
    return _reference(spec)


def _command(value: object) -> list[str]:
    """Split the `command` key into words, and refuse what only a shell would understand."""
    if isinstance(value, list):
        words = [word if isinstance(word, str) else values.text(word) for word in value]
    else:
        try:
            words = shlex.split(values.text(value).replace("\\\n", " "))
        except ValueError as error:
            raise Invalid(f"{error}.") from None
        if any("\xa0" in word for word in words):
            raise Invalid("has a non-breaking space. Type a plain one, or give the command as a list if it is meant.")
        if operators := {"&&", "||", "|", ">", ">>", "<", ";", "&", "2>&1"}.intersection(words):
            raise Invalid(f"runs without a shell, so '{min(operators)}' has no meaning. Move it to a script.")
    if not words:
        raise values.expected("a command such as: python train.py", value)
    return words


def _loader(value: object) -> dict[str, Any]:
    """Validate the `loader` section. A knob with a `${...}` reference is left for the caller to expand."""
    custom = isinstance(value, dict) and "_target_" in value
    loader = values.section(value, None if custom else (*KNOBS, *_SIMPLE_ARGUMENTS, *_REFERENCE_ARGUMENTS))
    for key, item in list(loader.items()):
        with under(key):
            if key in KNOBS:
                loader[key] = item if "${" in str(item) else parse_knob(key, item)
            elif key in (*_SIMPLE_ARGUMENTS, *_REFERENCE_ARGUMENTS) and item is None:
                del loader[key]
            elif key in _SIMPLE_ARGUMENTS:
                loader[key] = _SIMPLE_ARGUMENTS[key](item)
            elif key in _REFERENCE_ARGUMENTS:
                loader[key] = _reference(item)
    return loader


def _is_auto(value: object) -> bool:
    return str(value).strip().lower() == "auto"


def _candidates(knob: str, value: object, folder: Path) -> tuple[Any, ...] | None:
    """Parse a knob under `search:` into its sorted values. `auto` gives None."""
    if _is_auto(value):
        return None
    listed = value if isinstance(value, list) else [value]
    parsed = {parse_knob(knob, references.expand(item, folder)) for item in listed}
    if not parsed or (None in parsed and len(parsed) > 1):
        raise values.expected("auto, one value, or a list of values such as [1, 2]", value)
    return tuple(sorted(parsed))


def _check_combinations(config: Config) -> None:
    """Raise `Invalid` for keys that are valid alone but contradict each other."""
    arguments, baseline = config.arguments, config.baseline
    batch_searched = "batch_size" in config.candidates and "batch_size" not in config.fixed
    unbatched = (baseline | config.fixed).get("batch_size", 1) is None
    faults = [
        (
            config.command and (config.dataset or config.step is not None),
            "command",
            "takes the place of 'dataset' and 'step'. Keep one or the other.",
        ),
        (
            not config.command and not config.dataset,
            "dataset",
            "is missing. Name a function, as in 'dataset: data.py:make_dataset', or give a 'command'.",
        ),
        (config.train_loader and not config.command, "train_loader", "only has a meaning with 'command'."),
        (
            "sampler" in arguments and arguments.get("shuffle"),
            "loader.shuffle",
            "cannot go with a sampler. Remove it.",
        ),
        (
            "batch_sampler" in arguments
            and (
                any(arguments.get(name) for name in ("shuffle", "sampler", "drop_last"))
                or baseline.get("batch_size") not in (None, 1)
                or "batch_size" in config.candidates
            ),
            "loader.batch_sampler",
            "forms the batches itself. Remove batch_size, shuffle, sampler and drop_last.",
        ),
        (unbatched and arguments.get("drop_last"), "loader.drop_last", "needs a batch_size. Remove it."),
        (unbatched and batch_searched, "search.batch_size", "cannot be searched with 'batch_size: null'."),
        (
            config.has_placeholder("batch_size") and not (baseline.get("batch_size") or config.fixed.get("batch_size")),
            "loader.batch_size",
            "is missing. Give the value that you use now, which fills {batch_size} in the baseline.",
        ),
        (
            arguments.get("multiprocessing_context", "fork") not in ("fork", "spawn", "forkserver"),
            "loader.multiprocessing_context",
            "expected fork, spawn or forkserver.",
        ),
    ]
    for knob in WORKER_ARGUMENTS:
        idle = baseline.get("num_workers") == 0 and baseline.get(knob)
        faults.append((idle, f"loader.{knob}", "needs workers. Remove it, or raise num_workers."))
        idle = config.fixed.get("num_workers") == 0 and config.fixed.get(knob)
        faults.append((idle, f"search.{knob}", "needs workers. Remove it, or raise search.num_workers."))
    for key, spec in config.specs.items():
        for name in choices_named_in(spec):
            faults.append((name not in config.choices, key, f"names the choice '{name}', which search.choices lacks."))
    for typed, name in mistyped_placeholders(config.command or (), config.choices):
        faults.append((True, "command", f"has {typed}. The choice '{name}' goes there as {{{name}}}."))
    for found, key, problem in faults:
        if found:
            raise Invalid(problem, key)
