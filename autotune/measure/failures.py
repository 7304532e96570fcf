"""Turn an exception, or the end of a process's output, into a failure with a kind."""

import contextlib
import dataclasses
import logging
import re
import sys
import traceback
from collections.abc import Iterator

from autotune.config.errors import CURES, ConfigError, warn_once
from autotune.config.files import AUTOTUNE_FOLDER
from autotune.loading.signal_handlers import is_from_signal_handler
from autotune.measure.records import Failure

_OUR_FRAME = re.compile(rf'^  File "{re.escape(AUTOTUNE_FOLDER)}.*\n(    .*\n)*', re.MULTILINE)
_PATTERNS = {
    "host_memory": r"in pin memory thread[\s\S]*out of memory|can't allocate memory|\bMemoryError|"
    r"Cannot allocate memory|killed by signal: Killed|Signal 9 \(SIGKILL\) received",
    "gpu_memory": r"OutOfMemoryError|(CUDA|HIP|MPS backend)( error:)? out of memory|STATUS_ALLOC(ATION)?_FAILED|"
    r"CUDNN_STATUS_NOT_SUPPORTED",
    "shared_memory": r"Bus error|unable to allocate shared memory|unable to write to file </torch",
    "open_files": r"Too many open files|received 0 items of ancdata",
    "crash": r"DataLoader worker \(pid",
}


def classify_failure(failure: Failure) -> Failure:
    """Give a failure a more exact kind if its text shows that something ran out, or that a worker died."""
    text = f"{failure.message}\n{failure.details}"
    kind = next((kind for kind, pattern in _PATTERNS.items() if re.search(pattern, text)), failure.kind)
    # torch reports a dead worker from a signal handler, wherever the loop then is.
    where = "load" if "DataLoader worker (pid" in text and failure.where == "step" else failure.where
    return dataclasses.replace(failure, kind=kind, where=where)


def failure_from(error: BaseException, where: str) -> Failure:
    """Make a `Failure` from an exception, without autotune's own frames. `where` is setup, load or step."""
    if isinstance(error, ConfigError):
        return Failure("config", str(error), where=where)
    # From the text, since a worker's traceback comes as part of the message.
    details = _OUR_FRAME.sub("", "".join(traceback.format_exception(error))).strip()
    message = f"{type(error).__name__}: {str(error).strip()}".strip()
    if isinstance(error, SystemExit):
        message = f"the workload called exit({error.code!r})"
    elif "Traceback (most recent call last)" in message:  # raised in a worker
        message = message.splitlines()[-1]
    return classify_failure(Failure("error", message.splitlines()[0][:300], details[-20_000:], where))


def warn_of_shortage(error: Exception) -> None:
    """If the error says that shared memory or the open files have run out, tell the user the cure."""
    if (kind := classify_failure(Failure("error", str(error))).kind) in CURES:
        print(f"autotune: The loader ran out of {kind.replace('_', ' ')}. {CURES[kind]}", file=sys.stderr)


class InternalError(Exception):
    """autotune's own code failed, and not the script's or torch's. A live run survives it."""


@contextlib.contextmanager
def as_internal_error() -> Iterator[None]:
    """Turn what the block raises into an `InternalError`, unless a signal handler of the script's raised it."""
    try:
        yield
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        raise InternalError(repr(error)) from error


def warn_of_internal_error(error: Exception) -> None:
    """Warn that autotune has failed, and log the traceback."""
    logging.getLogger("autotune").debug("A fault in autotune", exc_info=error)
    warn_once(f"autotune has failed ({failure_from(error, 'load').message}). The script goes on with its own settings.")
