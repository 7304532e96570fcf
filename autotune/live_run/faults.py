"""Tell what autotune may put right from what is the script's to hear."""

import contextlib
import traceback
from collections.abc import Iterator

from autotune.config.errors import warn_once
from autotune.loading.torch_internals import is_torch_signal_handler
from autotune.measure.failures import failure_from


class OwnFault(Exception):
    """Raised by autotune's code, and not by the script's or torch's."""


@contextlib.contextmanager
def own_code() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_from_a_signal(error):
            raise
        raise OwnFault(repr(error)) from error


def is_from_a_signal(error: BaseException) -> bool:
    """Whether a signal handler of the script's raised it. Only a handler is passed the frame that it interrupts."""
    # Not the frame that caught it, whose locals would then keep the error, and the error the workers.
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]:
        own = frame.f_code.co_varnames[: frame.f_code.co_argcount + 1]
        given = [frame.f_locals.get(name) for name in own]
        given += [part for each in given if type(each) is tuple for part in each]
        if not is_torch_signal_handler(frame) and frame.f_back and any(each is frame.f_back for each in given):
            return True
    return False


def warn_of_own_fault(error: Exception) -> None:
    warn_once(f"autotune has failed ({failure_from(error, 'load').message}). The script goes on with its own settings.")
