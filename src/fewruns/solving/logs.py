"""The redirection of one thread's standard output, where solvers write their logs."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock, get_ident
from typing import Any, NamedTuple, TextIO


class _Redirection(NamedTuple):
    log: TextIO
    pins_stdout: bool


_redirections: dict[int, _Redirection] = {}
_redirections_lock = Lock()


class _ThreadRouter:
    """A replacement for `sys.stdout` that is the log of a redirected thread, and `stdout` in every other."""

    def __init__(self, stdout: TextIO) -> None:
        self.stdout = stdout

    def __getattr__(self, name: str) -> Any:
        redirection = _redirections.get(get_ident())
        return getattr(self.stdout if redirection is None else redirection.log, name)


@contextmanager
def redirect_thread_output(verbose: bool, pin_stdout: bool = False) -> Iterator[None]:
    """Send the current thread's standard output to standard error if `verbose`, and otherwise discard it.

    Unlike with `contextlib.redirect_stdout`, blocks in different threads may end in any order. `pin_stdout`
    stops other threads from assigning `sys.stdout`, for a block that replaces and restores it.
    """
    with _redirections_lock:
        is_pinned = any(redirection.pins_stdout for redirection in _redirections.values())
        if not is_pinned and not isinstance(sys.stdout, _ThreadRouter):
            sys.stdout = _ThreadRouter(sys.stdout)
        _redirections[get_ident()] = _Redirection(sys.stderr if verbose else io.StringIO(), pin_stdout)
    try:
        yield
    finally:
        with _redirections_lock:
            del _redirections[get_ident()]
            if not _redirections and isinstance(sys.stdout, _ThreadRouter):
                sys.stdout = sys.stdout.stdout
