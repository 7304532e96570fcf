"""How an exception becomes a failure."""

from autotune.measure.failures import failure_from


def test_a_message_that_opens_with_an_empty_line_is_not_lost():
    error = RuntimeError("\n    An attempt has been made to start a new process.\n    More follows.")
    assert failure_from(error, "setup").message == "RuntimeError: An attempt has been made to start a new process."
