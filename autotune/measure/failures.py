"""Turn an exception, or the end of a process's output, into a failure with a kind."""

import dataclasses
import os
import re
import traceback
from pathlib import Path

from autotune.config.errors import ConfigError
from autotune.measure.records import Failure

_PACKAGE = re.escape(f"{Path(__file__).parent.parent}{os.sep}")
_OUR_FRAME = re.compile(rf'^  File "{_PACKAGE}.*\n(    .*\n)*', re.MULTILINE)
_SIGNS = {
    "host_memory": r"in pin memory thread[\s\S]*out of memory|can't allocate memory|\bMemoryError|"
    r"Cannot allocate memory|killed by signal: Killed|Signal 9 \(SIGKILL\) received",
    "gpu_memory": r"OutOfMemoryError|(CUDA|HIP|MPS backend)( error:)? out of memory|STATUS_ALLOC(ATION)?_FAILED|"
    r"CUDNN_STATUS_NOT_SUPPORTED",
    "shared_memory": r"Bus error|unable to allocate shared memory|unable to write to file </torch",
    "open_files": r"Too many open files|received 0 items of ancdata",
    "crash": r"DataLoader worker \(pid",
}


def classify_failure(failure: Failure) -> Failure:
    """The failure under the name of what ran out, if its text says so."""
    text = f"{failure.message}\n{failure.details}"
    kind = next((kind for kind, signs in _SIGNS.items() if re.search(signs, text)), failure.kind)
    # torch reports a dead worker from a signal handler, wherever the loop then is.
    where = "load" if "DataLoader worker (pid" in text and failure.where == "step" else failure.where
    return dataclasses.replace(failure, kind=kind, where=where)


def failure_from(error: BaseException, where: str) -> Failure:
    if isinstance(error, ConfigError):
        return Failure("config", str(error), where=where)
    # From the text, since a worker's traceback comes as part of the message.
    details = _OUR_FRAME.sub("", "".join(traceback.format_exception(error))).strip()
    message = f"{type(error).__name__}: {error}".strip()
    if isinstance(error, SystemExit):
        message = f"the workload called exit({error.code!r})"
    elif "Traceback (most recent call last)" in message:  # raised in a worker
        message = message.splitlines()[-1]
    return classify_failure(Failure("error", message.splitlines()[0][:300], details[-20_000:], where))
