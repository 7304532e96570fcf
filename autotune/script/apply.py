"""Under `autotune run`: give the script's training loader the profile's settings."""

import sys
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from autotune.building import retune, settings_of
from autotune.config import load_config
from autotune.lookup import look_up
from autotune.profile import all_profiles
from autotune.script.identity import Names, shuffles
from autotune.settings import changed, describe, knob_values
from autotune.threads import WorkerInit


def install(config_path: str) -> None:
    real_iter, names = DataLoader.__iter__, Names()
    wanted: list[str | None] = []

    def is_training_loader(loader: Any) -> bool:
        name = names.of(loader)
        if not wanted:
            config = load_config(config_path)
            recorded = [profile.workload.get("loader") for profile in all_profiles(config)[0]]
            wanted.append(config.train_loader or next(filter(None, recorded), None))
        if wanted[0] is None:  # the profile comes from a `dataset` config
            first = next((each for each in names.order if "shuffled" in each), None)
            return name == first if shuffles(loader) else False
        return names.matches(name, wanted[0])

    def tuned_iter(loader: Any) -> Any:
        # A loader from load_tuned_loader() has its settings, and so has one that came by before.
        if get_worker_info() is None and is_training_loader(loader) and not _is_tuned(loader):
            # Looked up only now, when a launcher such as Lightning's has said how many ranks there are.
            config = load_config(config_path)
            found = look_up(config, strict=False, passed=("batch_size",))
            threads = {knob: value for knob, value in config.baseline.items() if "threads" in knob}
            tuned = {knob: value for knob, value in found.tuned.items() if knob != "batch_size"}
            settings = changed(settings_of(loader), **threads | tuned)
            retune(loader, settings)
            settings.apply_threads()
            print(f"autotune: {describe(knob_values(settings))} (from {found.source})", file=sys.stderr)
        return real_iter(loader)

    DataLoader.__iter__ = tuned_iter  # type: ignore[method-assign]


def _is_tuned(loader: Any) -> bool:
    return isinstance(loader.worker_init_fn, WorkerInit)
