"""Ctrl-C, SIGTERM and SIGHUP, which all stop a run by raising KeyboardInterrupt in the main thread.

No other exception will do: Ray's waits and asyncio's callbacks lose any other that a signal handler raises.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Protocol

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# `timeout`, Slurm and a closing terminal each deliver one request twice: directly, and through a parent or the group.
_DUPLICATE_SECONDS = 0.5


@dataclass
class _State:
    first_signal_at: float | None = None
    instead_of_raising: Callable[[], object] | None = None


_state = _State()


def _handle(number: int, frame: object) -> None:
    if _state.first_signal_at is None:
        _state.first_signal_at = time.monotonic()
        if callback := _state.instead_of_raising:
            callback()
            return
    elif time.monotonic() - _state.first_signal_at < _DUPLICATE_SECONDS:
        return
    raise KeyboardInterrupt


@contextmanager
def handling_signals() -> Iterator[None]:
    """May be nested. A signal that this process was told to ignore, as by nohup, stays ignored."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [n for n in STOP_SIGNALS if in_main_thread and signal.getsignal(n) not in (signal.SIG_IGN, _handle)]
    previous = {number: signal.signal(number, _handle) for number in numbers}
    try:
        with _stopping_quietly() if previous else nullcontext():
            yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if previous:
            _state.first_signal_at = None


@contextmanager
def _stopping_quietly() -> Iterator[None]:
    """A KeyboardInterrupt lands on any line, also in libraries that lose it, wrap it or trip over it."""
    on_unraisable, on_thread_failure = sys.unraisablehook, threading.excepthook

    def signal_again(lost: Any) -> None:
        if lost.exc_type is not KeyboardInterrupt:
            return on_unraisable(lost)
        _state.first_signal_at = None  # it landed in a finalizer, so the next one counts as the first
        threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM)).start()

    sys.unraisablehook = signal_again
    threading.excepthook = lambda failure: None if stop_requested() else on_thread_failure(failure)
    try:
        yield
    except (RuntimeError, ImportError) as error:  # as from `__set_name__`, and from a native module's start
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__ from None
        raise
    finally:
        sys.unraisablehook, threading.excepthook = on_unraisable, on_thread_failure


def saved_handlers() -> Callable[[], None]:
    """A function that puts the present handlers back, after a library or its native code has installed its own."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def restore() -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if handler is not None:
                    signal.signal(number, handler)

    return restore


def stop_requested() -> bool:
    return _state.first_signal_at is not None


def raise_if_stop_requested() -> None:
    """Also makes up for a KeyboardInterrupt that was swallowed, as Prefect does while it closes a subflow."""
    if stop_requested():
        raise KeyboardInterrupt


def defer_stop(callback: Callable[[], object] | None) -> None:
    """From now on the first signal calls `callback` and raises nothing; a second still raises. None ends that."""
    _state.instead_of_raising = callback


def is_stop_deferred() -> bool:
    return _state.instead_of_raising is not None


@contextmanager
def stop_deferred(callback: Callable[[], object]) -> Iterator[None]:
    """A first signal within the block is raised at its end."""
    defer_stop(callback)
    try:
        yield
    finally:
        defer_stop(None)
    raise_if_stop_requested()


@contextmanager
def signals_blocked() -> Iterator[None]:
    """A process that is started within the block never receives them, nor do its children."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def print_if_possible(message: str) -> None:
    """A stop often takes away the terminal, or the `tee` that was reading stderr. That must not cost the checkpoint."""
    from jori.infra.progress import console

    with suppress(OSError, SystemExit):  # rich exits on a broken pipe
        console.print(message)


def announce_checkpoint() -> None:
    """Writes unbuffered, since a signal handler may have interrupted a write to the same stream."""
    with suppress(OSError):
        os.write(2, b"Stopping after this step and its checkpoint. A second signal stops at once.\n")


class StopRequests(Protocol):
    """How a training process learns that the run should stop."""

    def deferred(self) -> AbstractContextManager[None]:
        """Within the block, a signal waits for the loop to notice it. Outside, it stops the run at once."""

    def requested(self) -> bool: ...


class LocalStopRequests:
    """For a training process that receives the signals itself, as under torchrun."""

    def __init__(self, announce: bool) -> None:
        self._callback = announce_checkpoint if announce else lambda: None

    def deferred(self) -> AbstractContextManager[None]:
        return stop_deferred(self._callback)

    def requested(self) -> bool:
        return stop_requested()
