"""A whole search in the test's own process, which spares the start of a host."""

import time

from torch.utils.data import DataLoader

from autotune.hosts.local_runner import LocalRunner
from autotune.measure.feed import FeedContext
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.timeline import Meter
from autotune.profiles.storage import write_profile
from tests.conftest import Host


def search(project, dataset, workers=0, step=lambda batch: time.sleep(0.004), **knobs):
    """Writes the profile, and returns the outcome. Other knobs than the worker count stay, unless they are given."""
    loader = DataLoader(dataset, 4, num_workers=workers)
    (folder := project.folder / "workspace").mkdir(exist_ok=True)
    runner = LocalRunner(loader, step, FeedContext(Meter(), Heartbeat(folder)), tunable={"num_workers", *knobs})
    config = project.configure(
        loader={"batch_size": 4, "num_workers": workers}, search={"num_workers": sorted({workers, 3})} | knobs
    )
    try:
        outcome = Host(config, runner, runner.start()).search_knobs()
    finally:
        runner.close()
    write_profile(outcome.profile)
    return outcome
