"""What is derived from the meter's log. A loop is written as words: an event and its seconds, or a bare pause."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.measure.timeline import (
    BACKWARD,
    BATCH,
    END,
    START,
    UPDATE,
    Event,
    Timeline,
    loop_period,
    other_loader_groups,
    seconds_between_epochs,
)
from autotune.profiles.identity import LoaderInfo

KINDS = {"(": START, "": BATCH, ")": END, "]": END}


def log(text):
    """`a(2` starts a pass of `a` in 2 s, `a3` is a batch, `a)0` the end, and `a]0` that of a pass cut short."""
    events, now = [], 0.0
    for word in text.split():
        if word in (BACKWARD, UPDATE):
            events.append(Event(word, "", now, now))
        elif word.isdigit():
            now += int(word)
        else:
            kind = word[1:-1]
            events.append(Event(KINDS[kind], word[0], now, now := now + int(word[-1]), 10, kind == ")"))
    return events


def timeline(text, loaders="a"):
    (line := Timeline(loaders)).read(log(text))
    return line


def test_waits_and_steps_add_up_and_other_loaders_are_left_out():
    line = timeline("a(2 a3 1 v(5 v9 9 v)1 9 a1 1 a)1 9 v(5 v9 v)1 a(2 a3 1 a)0")
    assert line.rows() == ((5, 1), (1, 1), (6, 1))
    assert (line.epoch_ends, line.spawning) == ([(2, 9), (3, 15)], 3)


def test_loaders_that_are_read_together_share_their_batches():
    assert timeline("a(1 b(1 a2 b3 1 a0 b4 1 a)0 b]1", "ab").rows() == ((7, 1), (4, 1))
    assert timeline("a(1 b(1 a2 b3 1 a0 b4 1 a)0 b]1", "ab").epoch_ends == [(2, 14)]


def test_steps_that_a_loop_takes_after_its_loader_has_ended_are_counted():
    line = timeline("a(0 a1 a1 a)0 4 backward 4 backward 1 update 9 v(0 v1 backward v)0")
    assert line.epoch_ends == [(2, 11)] and line.step_seconds(0, 2) == 9


def test_the_period_is_the_usual_count_of_batches_between_optimizer_steps():
    assert loop_period(log("a1 a1 a1 update b1 " * 4 + "a1 update"), "a") == 3
    assert loop_period(log("a1 update a1"), "a") is None


def test_an_epoch_is_split_into_its_stages():
    epoch = "a(0 a1 backward n(0 n1 1 n1 1 n)0 a1 backward a)0 2 b(0 c(0 b1 c1 backward b1 c1 backward b)0 c]0 "
    events = log(f"{epoch} v(1 v2 1 v2 1 v]0 3 a(0")
    loaders = {name: (LoaderInfo(name), length) for name, length in zip("abcnv", (2, 3, 2, 2, 10), strict=True)}
    stages = {
        "".join(each.name for each in stage.loaders): stage for stage in other_loader_groups(events, "a", loaders)
    }
    assert {name: (s.trains, s.nested) for name, s in stages.items()} == {
        "bc": (True, False),
        "n": (False, True),
        "v": (False, False),
    }
    assert (stages["n"].seconds, stages["n"].wait, stages["v"].seconds) == pytest.approx((4, 0.5, 31))
    assert seconds_between_epochs(events, "a") == 5


@given(st.lists(st.integers(0, 9), min_size=1, max_size=4), st.integers(1, 6), st.integers(1, 9))
def test_work_that_a_device_catches_up_between_passes_still_counts(gaps, batches, step):
    """The loop queues its steps at once, so the device is the limit, however long the script rests between passes."""
    events = log(" ".join(f"a(0 {'a0 ' * batches} a)0 {gap}" for gap in gaps))
    (line := Timeline("a")).read(events)
    finish = 0.0
    for number, event in enumerate(each for each in events if each.kind == BATCH):
        finish = max(finish, event.came) + step
        line.set_lag(number, finish - event.came)
    assert line.done == [step * (number + 1) for number in range(batches * len(gaps))]
    assert line.epoch_ends[-1][1] == line.work_seconds(0, len(line.done)) == line.done[-1]
