"""Delivery of KeyboardInterrupt and of timeouts while native code runs."""

import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from threading import Thread, current_thread, main_thread

from fewruns.status import Deadline, DeadlineExceeded

GRACE_SECONDS = 1.0
"""How long a solver may overrun its own time limit before it is cancelled or abandoned."""

_POLL_INTERVAL_SECONDS = 0.05


def call_in_thread[Result](
    function: Callable[[], Result],
    cancel: Callable[[], None] | None = None,
    deadline: Deadline | None = None,
    cancel_timeout: float | None = 0.5,
    reclaim_sigint: bool = False,
) -> Result:
    """Call `function` in a new thread, because Python handles signals only between bytecode instructions.

    On KeyboardInterrupt, or `GRACE_SECONDS` after `deadline`, call `cancel` and wait up to `cancel_timeout`
    seconds (None: without a limit). A thread that is still running then, or that has no `cancel`, finishes
    in the background, and a timeout raises `DeadlineExceeded`. `reclaim_sigint` keeps reinstalling Python's
    signal handler, for a `function` that replaces it and then ignores the signal.
    """
    future: Future[Result] = Future()
    deadline = deadline or Deadline()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    def cancel_thread() -> None:
        if cancel is not None:
            cancel()
            wait([future], cancel_timeout)

    thread = Thread(target=resolve_future, daemon=True)
    try:
        thread.start()
        while thread.is_alive() and deadline.elapsed_seconds < deadline.time_limit + GRACE_SECONDS:
            thread.join(_POLL_INTERVAL_SECONDS)  # On Windows a join without a timeout is uninterruptible.
            if (
                reclaim_sigint
                and current_thread() is main_thread()
                and callable(handler := signal.getsignal(signal.SIGINT))
            ):
                signal.signal(signal.SIGINT, handler)
    except KeyboardInterrupt:
        cancel_thread()
        raise
    if not future.done():
        cancel_thread()
    if not future.done():
        raise DeadlineExceeded
    return future.result()


@contextmanager
def propagate_interrupt() -> Iterator[None]:
    """Re-raise on exit a KeyboardInterrupt that the block suppressed or converted to another exception."""
    if (
        current_thread() is not main_thread()
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return
    is_interrupted = False

    def handle_sigint(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle_sigint)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if is_interrupted:
            raise KeyboardInterrupt
