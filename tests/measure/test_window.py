import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.config.settings import Settings
from autotune.measure.records import Request
from autotune.measure.timeline import BATCH, START, Event, Timeline
from autotune.measure.window import TrialWindow


def take(window, line, at, step, samples=10):
    line.read([Event(BATCH, "a", line.done[-1] if line.done else 0.0, at, samples)])
    line.finish_step(at + step)
    if window.opens_now():
        window.opened = len(line.done)


def start(workers, epoch=None, period=1, **request):
    (line := Timeline(["a"])).read([Event(START, "a", 0.0, 0.0)])
    return TrialWindow(line, Request("trial", Settings(workers), **request), epoch, epoch and epoch // 10, period), line


def play(workers, load, step, late=0.0, epoch=None, period=1, **request):
    """Workers that all deliver a batch of 10 every `load` seconds, to a loop that steps once a `period`."""
    window, line = start(workers, epoch, period, **request)
    while more := window.remaining(lambda: load):
        for index in range(len(line.done), len(line.done) + more):
            at = max([late + (index // workers + 1) * load, *line.done[-1:]])
            take(window, line, at, step * period * ((index + 1) % period == 0))
    window.batches = len(line.done)
    return window


@given(st.integers(1, 16), st.floats(0.005, 0.5), st.floats(0.001, 0.2), st.integers(2, 16))
def test_a_window_spans_whole_groups_and_so_never_passes_the_ceiling(workers, load, step, period):
    rate = play(workers, load, step, period=period).measure().samples_per_sec
    assert rate <= 1.0001 * 10 / step
    assert rate == pytest.approx(10 / max(load / workers, step), rel=0.1)


@given(st.integers(1, 64), st.floats(0.005, 3), st.floats(0.001, 0.5), st.floats(0, 5))
def test_the_rate_is_the_steady_one_whatever_the_rounds_and_the_start(workers, load, step, start):
    assert play(workers, load, step, start).measure().samples_per_sec == pytest.approx(
        10 / max(load / workers, step), rel=0.02
    )


def test_the_start_counts_over_the_real_epoch():
    found = play(2, 0.01, 0.01, late=5, epoch=5000).measure()
    assert (found.steady_per_sec, found.samples_per_sec, found.start_share) == pytest.approx((1000, 500, 0.5), rel=0.02)


def test_a_hopeless_trial_is_abandoned_after_its_first_round():
    window = play(8, 2.5, 0.01, best_rate=1000, give_up_after=2)
    assert window.batches <= 9 < play(8, 2.5, 0.01).batches
    assert window.measure().samples_per_sec == pytest.approx(32, rel=0.1)


@given(st.integers(2, 32), st.floats(0.05, 1), st.floats(0, 1), st.floats(0.1, 3))
def test_an_abandoned_trial_gets_no_credit_for_queued_batches(workers, load, start, patience):
    true = 10 / max(load / workers, 0.002)
    window = play(workers, load, 0.002, start, best_rate=1.9 * true, give_up_after=patience)
    assert window.measure().samples_per_sec <= 1.02 * true


def test_a_crowds_first_round_is_not_its_pace():
    window, line = start(48)
    while more := window.remaining():
        for index in range(len(line.done), len(line.done) + more):
            arrival = 1.3 if not index else 2 + (index // 48 + 1) * 1.6  # the first worker has a head start
            take(window, line, max([arrival, *line.done[-1:]]), 0.01)
    assert window.measure().samples_per_sec == pytest.approx(300, rel=0.02)


def test_a_slow_start_is_no_reason_to_give_up_unless_asked():
    assert play(8, 0.1, 0.01, late=30, best_rate=200).measure().samples_per_sec == pytest.approx(800, rel=0.02)


def test_a_slow_step_does_not_wait_for_a_round_of_many_workers():
    assert play(32, 0.5, 2.0).batches <= 5
