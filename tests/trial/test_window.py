import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.settings import Settings
from autotune.trial.messages import Request
from autotune.trial.window import Window


def play(workers, load, step, start=0.0, epoch=None, **request):
    """Workers that all deliver a batch of 10 every `load` seconds."""
    window, due = Window(Request("trial", Settings(workers), **request), epoch, epoch and epoch // 10), 0
    while more := window.remaining(lambda: load):
        for index in range(due, due := due + more):
            window.got.append(max([start + (index // workers + 1) * load, *window.done[-1:]]))
            window.samples.append(10)
            if window.done and window.opens_now(window.got[-1] + step):
                window.opened = index + 1
            window.done.append(window.got[-1] + step)
    return window


@given(st.integers(1, 64), st.floats(0.005, 3), st.floats(0.001, 0.5), st.floats(0, 5))
def test_the_rate_is_the_steady_one_whatever_the_rounds_and_the_start(workers, load, step, start):
    assert play(workers, load, step, start).estimate().rate == pytest.approx(10 / max(load / workers, step), rel=0.02)


def test_the_start_counts_over_the_real_epoch():
    found = play(2, 0.01, 0.01, start=5, epoch=5000).estimate()
    assert (found.steady, found.rate, found.start_share) == pytest.approx((1000, 500, 0.5), rel=0.02)


def test_a_hopeless_trial_is_abandoned_after_its_first_round():
    window = play(8, 2.5, 0.01, rival=1000, give_up_after=2)
    assert len(window.done) <= 9 < len(play(8, 2.5, 0.01).done)
    assert window.estimate().rate == pytest.approx(32, rel=0.1)


@given(st.integers(2, 32), st.floats(0.05, 1), st.floats(0, 1), st.floats(0.1, 3))
def test_an_abandoned_trial_gets_no_credit_for_queued_batches(workers, load, start, patience):
    true = 10 / max(load / workers, 0.002)
    window = play(workers, load, 0.002, start, rival=1.9 * true, give_up_after=patience)
    assert window.estimate().rate <= 1.02 * true


def test_a_crowds_first_round_is_not_its_pace():
    window, due = Window(Request("trial", Settings(48)), None, None), 0
    while more := window.remaining():
        for index in range(due, due := due + more):
            arrival = 1.3 if not index else 2 + (index // 48 + 1) * 1.6  # the first worker has a head start
            window.got.append(max([arrival, *window.done[-1:]]))
            window.samples.append(10)
            if window.done and window.opens_now(window.got[-1] + 0.01):
                window.opened = index + 1
            window.done.append(window.got[-1] + 0.01)
    assert window.estimate().rate == pytest.approx(300, rel=0.02)


def test_a_slow_start_is_no_reason_to_give_up_unless_asked():
    assert play(8, 0.1, 0.01, start=30, rival=200).estimate().rate == pytest.approx(800, rel=0.02)


def test_a_slow_step_does_not_wait_for_a_round_of_many_workers():
    assert len(play(32, 0.5, 2.0).done) <= 5
