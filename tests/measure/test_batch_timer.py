"""A real run's timer, on a clock that only the steps move."""

import time

import pytest

from autotune.config.settings import Settings
from autotune.measure.batch_timer import BatchTimer, ProcessTotals


def timed(monkeypatch, steps):
    now = [1.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    timer = BatchTimer(ProcessTotals(), id)
    timer.begin(list)
    timer.set_settings(Settings())
    for seconds in (*steps, 0):
        timer.take(list)
        now[0] += seconds
    timer.end()
    return timer


@pytest.mark.parametrize("group", [1, 8, 32])
def test_a_loop_that_does_its_work_in_bursts_never_pauses(monkeypatch, group):
    timer = timed(monkeypatch, [0, *([0] * (group - 1) + [0.1 * group]) * 20])
    assert timer.total.mean_step == pytest.approx(0.1) and all(each.settings for each in timer.closed)


def test_a_pause_is_left_out_and_a_step_that_stays_slow_is_not(monkeypatch):
    timer = timed(monkeypatch, [0.1] * 20 + [30] + [0.1] * 20)
    assert timer.total.mean_step == pytest.approx(0.1) and sum(not each.settings for each in timer.closed) == 1
    timer = timed(monkeypatch, [0.1] * 20 + [30] * 5)
    assert timer.total.step > 4 * 30
