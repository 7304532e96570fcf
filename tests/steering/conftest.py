import pytest

from autotune.steering import hooks


@pytest.fixture
def runs(project, forking, monkeypatch):
    """The live runs of a test in this process. They end with it."""
    made, real = [], hooks.Run
    monkeypatch.setattr(hooks, "Run", lambda *given, **options: made.append(real(*given, **options)) or made[-1])
    yield made
    for run in made:
        run.report()
    hooks._run.cache_clear()
