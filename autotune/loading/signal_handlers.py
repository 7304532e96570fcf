"""Recognise the errors that a script's signal handlers raise in the middle of autotune's code."""

import traceback


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether one of the script's signal handlers raised the error, so that it must reach the script.

    A handler is known by being passed the frame that it interrupts.
    """
    from autotune.loading.torch_internals import is_torch_signal_handler  # not at the top, as it imports torch

    # Not the frame that caught it, whose locals would then keep the error, and the error the workers.
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]:
        own = frame.f_code.co_varnames[: frame.f_code.co_argcount + 1]
        given = [frame.f_locals.get(name) for name in own]
        given += [part for each in given if type(each) is tuple for part in each]
        if not is_torch_signal_handler(frame) and frame.f_back and any(each is frame.f_back for each in given):
            return True
    return False
