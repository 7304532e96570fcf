import pytest

from autotune.live_run import run as hooks
from autotune.live_run.run import _run_for


@pytest.fixture
def runs(project, forking, monkeypatch):
    """The live runs of a test in this process. They end with it."""
    made, real = [], hooks.LiveRun
    monkeypatch.setattr(hooks, "LiveRun", lambda *given, **options: made.append(real(*given, **options)) or made[-1])
    yield made
    for run in made:
        run.report()
    _run_for.cache_clear()
