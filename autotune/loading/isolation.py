"""Start workers that the script did not ask for, so that neither they nor their start disturb its process."""

import contextlib
import gc
import os
import signal
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from autotune.loading.torch_internals import preserve_child_handler, started_backend

_DESCRIPTORS = "/proc/self/fd"
_STANDARD_STREAMS = 3
# What this thread's next forks get. `cut_off` has the files, by inode, that they must not use. `freezes` says that they
# leave the garbage that they inherit alone.
_forking = threading.local()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _preserve_interrupts() -> Iterator[None]:
    """Raise a Ctrl-C again if it was lost in the block. Python drops exceptions from the handlers of a fork."""
    handler, raised = signal.getsignal(signal.SIGINT), list[BaseException]()
    if not callable(handler) or not _in_main_thread():
        yield
        return

    def recording(number: int, frame: Any) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            raised.append(error)
            raise

    signal.signal(signal.SIGINT, recording)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if raised:
            raise raised.pop()


@contextlib.contextmanager
def pause_alarm() -> Iterator[None]:
    """Stop the script's `SIGALRM` timer in the block, so that it does not take autotune's work for a stall."""
    can_pause = hasattr(signal, "setitimer") and _in_main_thread()  # which could otherwise set a new one meanwhile
    left, interval = signal.setitimer(signal.ITIMER_REAL, 0) if can_pause else (0.0, 0.0)
    try:
        yield
    finally:
        if left:
            signal.setitimer(signal.ITIMER_REAL, left, interval)


def _do_nothing(number: int, frame: object) -> None:
    """A signal handler. Unlike `SIG_IGN`, it is not passed on to programs that loading starts."""


def drop_signal_handlers() -> None:
    """Take the script's signal handlers out of this worker. One that saves a checkpoint would save an old one."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGTERM}:  # torch sets that one, and ends its workers with it
        if callable(signal.getsignal(number)):
            signal.signal(number, _do_nothing)


def _open_files() -> Iterator[tuple[int, os.stat_result]]:
    """Yield this process's descriptors beyond the standard streams, with their status. It needs Linux."""
    for name in os.listdir(_DESCRIPTORS) if sys.platform == "linux" and os.path.isdir(_DESCRIPTORS) else ():
        with contextlib.suppress(OSError):  # it has been closed meanwhile
            if int(name) >= _STANDARD_STREAMS:
                yield int(name), os.fstat(int(name))


def _detach(descriptor: int, status: os.stat_result, is_cut_off: bool) -> None:
    """Make an inherited descriptor this process's own.

    A file that can be read is opened again, which gives it an offset of its own. What `is_cut_off` becomes the null
    device, on which a connection pool sees a closed connection and makes a new one.
    """
    import fcntl  # only where there are forks

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if stat.S_ISREG(status.st_mode) and flags & os.O_ACCMODE != os.O_WRONLY:
        own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags & ~os.O_NOFOLLOW | os.O_NOCTTY)
        os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    elif is_cut_off:
        own = os.open(os.devnull, os.O_RDWR)
    else:
        return
    os.dup2(own, descriptor, os.get_inheritable(descriptor))
    os.close(own)


def _before_fork() -> None:
    """Hold garbage collections and signals back from the child, until it is ready for them."""
    if getattr(_forking, "freezes", False):
        _forking.was_collecting = gc.isenabled()
        gc.disable()
    if hasattr(_forking, "cut_off"):
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def _resume() -> None:
    """Undo what `_before_fork` did."""
    if vars(_forking).pop("was_collecting", False):
        gc.enable()
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork() -> None:
    """Set a child up that was forked in the block of `freezing_garbage` or `isolating_forks`."""
    if vars(_forking).pop("freezes", False):
        gc.freeze()
    if (cut_off := vars(_forking).pop("cut_off", None)) is not None:
        drop_signal_handlers()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for descriptor, status in _open_files():
            with contextlib.suppress(OSError):
                _detach(descriptor, status, (status.st_dev, status.st_ino) in cut_off)
    _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_resume, after_in_child=_after_fork)


@contextlib.contextmanager
def freezing_garbage() -> Iterator[None]:
    """Keep the workers that are forked in the block from collecting the script's garbage.

    In the middle of training that may hold a CUDA event, and freeing one in a fork aborts the process.
    """
    outer, _forking.freezes = getattr(_forking, "freezes", False), True
    try:
        yield
    finally:
        _forking.freezes = outer


def collect_device_garbage() -> None:
    """Make it safe to fork workers that do not freeze the garbage, which would make them quicker than the script's."""
    if started_backend():
        gc.collect()


@contextlib.contextmanager
def isolating_forks(*, is_check: bool = False) -> Iterator[None]:
    """Keep the workers that are forked in the block apart from the script.

    They run none of its signal handlers, finalize none of its garbage, and share no file offset or socket with it. The
    worker of a check also loses its pipes and the files that are only written, as its reading must have no effect.
    """
    kinds: list[Callable[[int], bool]] = [stat.S_ISSOCK, stat.S_ISFIFO, stat.S_ISREG] if is_check else [stat.S_ISSOCK]
    _forking.cut_off = {
        (status.st_dev, status.st_ino) for _, status in _open_files() if any(kind(status.st_mode) for kind in kinds)
    }
    try:
        with freezing_garbage():
            yield
    finally:
        vars(_forking).pop("cut_off", None)


@contextlib.contextmanager
def preserve_signals() -> Iterator[None]:
    """Start workers in the block without losing a Ctrl-C, or the script's own handler for `SIGCHLD`."""
    with _preserve_interrupts(), preserve_child_handler() if _in_main_thread() else contextlib.nullcontext():
        yield
