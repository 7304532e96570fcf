"""How a loader begins in a live run: tuned or only watched, and from which settings."""

from typing import Any

from torch.utils.data import IterableDataset

from autotune.config.errors import ProfileError, warn_once
from autotune.config.settings import Settings, describe_changes, with_knobs
from autotune.config.train_config import Config
from autotune.live_run import profiles
from autotune.live_run.loaders import LiveLoader, WatchedLoader, Whole
from autotune.loading.building import settings_of
from autotune.loading.hooks import engine_for
from autotune.loading.live_engine import can_replace_workers
from autotune.measure.records import LoaderInfo
from autotune.profiles import machine
from autotune.safety.safeguards import prepare_safeguards, with_safeguards


def own_settings(loader: Any) -> Settings:
    """As the script has them. For a loader from `load_tuned_loader()`, the workers that it had untuned."""
    own, origin = _settings(loader), _origin(loader)
    return with_knobs(own, num_workers=origin.workers, persistent_workers=origin.persistent) if origin else own


def _settings(loader: Any) -> Settings:
    return with_knobs(settings_of(loader), worker_threads=getattr(loader.worker_init_fn, "threads", None))


def _origin(loader: Any) -> Any:
    return getattr(loader.worker_init_fn, "origin", None)


def new_follower(
    run: Whole, config: Config, loader: Any, signs: LoaderInfo, own: Settings, *, is_watched: bool
) -> WatchedLoader:
    is_stream = isinstance(loader.dataset, IterableDataset)
    is_bound = not can_replace_workers(loader) or (is_stream and bool(_origin(loader)))
    has_profile = not is_watched and (is_bound or is_stream) and apply_profile(run, config, loader, signs, own)
    if is_watched or is_bound or has_profile:
        watcher = WatchedLoader(run, signs, settings_of(loader))
        watcher.can_be_tuned = not (is_bound or is_stream)
        return watcher
    follower = LiveLoader(run, signs, own, loader, config)
    fixed = {knob: value for knob, value in config.fixed.items() if knob != "batch_size"}
    if origin := _origin(loader):  # it is from load_tuned_loader()
        tuned = with_knobs(
            _settings(loader), intra_op_threads=own.intra_op_threads, **dict(loader.worker_init_fn.boosts)
        )
        is_checked = origin.checked and origin.searched == type(loader.dataset).__name__
        follower.start_with(tuned, "its profile", is_checked=is_checked)
    elif start := _start_for(config, signs, own):
        settings = with_knobs(start.settings, **fixed)
        follower.start_with(settings, start.found.source, is_checked=start.is_checked, gain=start.gain)
    elif fixed and follower.trains:
        follower.start_with(with_knobs(own, **fixed), config.shown, is_checked=False)
    return follower


def _start_for(config: Config, signs: LoaderInfo, own: Settings) -> profiles.Start | None:
    try:
        return profiles.start_for(config, signs, own)
    except ProfileError as error:
        warn_once(f"{error} The run starts from the script's own settings.")
        return None


def apply_profile(run: Whole, config: Config, loader: Any, signs: LoaderInfo, own: Settings) -> bool:
    """A loader that cannot change its workers as it goes gets this machine's profile, as under `autotune run`."""
    if _origin(loader) or not (start := _start_for(config, signs, own)):
        return False
    is_of_here = start.found.profile and start.found.profile.machine in machine.known_as()
    if not (is_of_here and describe_changes(own, start.settings)):
        return False
    engine_for(loader).retune(loader, start.settings)
    origin = start.found.origin(config, own, start.seen)
    loader.worker_init_fn = with_safeguards(loader.worker_init_fn, origin, start.plain, start.settings)
    prepare_safeguards(loader)
    changes = describe_changes(own, settings_of(loader)) or "changed nothing"
    run.say(f"{changes} for {signs.name} (from {start.found.source})")
    return True
