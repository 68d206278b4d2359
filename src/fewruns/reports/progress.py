"""A progress bar that is shown only in a terminal or notebook, after an initial delay."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from html import escape
from importlib import import_module
from typing import Any

_INITIAL_DELAY_SECONDS = 1.0
_REFRESH_INTERVAL_SECONDS = 0.2
_LINE_WIDTH = 78
_BAR_WIDTH = 24
# Held by the outermost progress bar, so that nested ones, such as the fits in a backtest, are hidden.
_display_lock = threading.Lock()


class _TerminalDisplay:
    """One line of standard error that is overwritten on each update."""

    def draw_bar(self, description: str, fraction: float | None, counters: str) -> None:
        from rich.console import Console
        from rich.progress_bar import ProgressBar

        console = Console(stderr=True)
        with console.capture() as bar:
            console.print(
                ProgressBar(None if fraction is None else 1, fraction or 0, width=_BAR_WIDTH), end=""
            )
        # Padding erases a longer previous status, and truncation keeps the line from wrapping.
        label = description[:34]
        width = _LINE_WIDTH - len(label) - _BAR_WIDTH - 2
        print(f"\r{label} {bar.get()} {counters:{width}.{width}}\r", end="", file=sys.stderr, flush=True)

    def clear_bar(self) -> None:
        print(f"\r{'':{_LINE_WIDTH}}\r", end="", file=sys.stderr, flush=True)


class _NotebookDisplay:
    """One cell output that is updated in place, so that the saved notebook contains no progress bar."""

    def __init__(self) -> None:
        display: Any = import_module("IPython.display").display
        self.handle = display({"text/plain": ""}, raw=True, display_id=True)

    def draw_bar(self, description: str, fraction: float | None, counters: str) -> None:
        bar = "<progress>" if fraction is None else f'<progress value="{fraction:.3f}">'
        self.handle.update({"text/html": f"{escape(description)} {bar}</progress> {counters}"}, raw=True)

    def clear_bar(self) -> None:
        self.handle.update({"text/plain": ""}, raw=True)


class _ProgressTracker:
    """A step counter that refreshes its display at a limited rate."""

    def __init__(self, description: str, total: float | None) -> None:
        self.description = description
        self.total = total
        self.completed_steps = 0.0
        self.status = ""
        self.start_time = time.monotonic()
        self.next_refresh_time = self.start_time + _INITIAL_DELAY_SECONDS
        self.display: _TerminalDisplay | _NotebookDisplay | None = None

    def add_steps(self, step_count: float = 1, *, status: str = "") -> None:
        self.status = status or self.status
        self.completed_steps += step_count
        if (now := time.monotonic()) < self.next_refresh_time:
            return
        self.next_refresh_time = now + _REFRESH_INTERVAL_SECONDS
        self.display = self.display or (_NotebookDisplay() if _is_notebook() else _TerminalDisplay())
        fraction = min(self.completed_steps / self.total, 1) if self.total else None
        counter = f"{self.completed_steps:,.0f}" if fraction is None else f"{fraction:4.0%}"
        self.display.draw_bar(
            self.description, fraction, f"{self.status or counter}  {now - self.start_time:.0f} s"
        )


def _is_notebook() -> bool:
    """Return whether standard error belongs to a Jupyter kernel."""
    return type(sys.stderr).__module__.startswith("ipykernel")


@contextmanager
def show_progress(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Show a progress bar while the block runs.

    Parameters
    ----------
    description : str
        The label of the bar.
    total : float, optional
        The total step count. Without it, the bar shows a count instead of a percentage.

    Yields
    ------
    callable
        A function that takes the number of newly completed steps, 1 by default, and a keyword `status`,
        which replaces the counter from then on.
    """
    is_interactive = _is_notebook() or (sys.stderr is not None and sys.stderr.isatty())
    if not (is_interactive and _display_lock.acquire(blocking=False)):
        yield lambda step_count=1, *, status="": None
        return
    tracker = _ProgressTracker(description, total)
    try:
        yield tracker.add_steps
    finally:
        _display_lock.release()
        if tracker.display is not None:
            tracker.display.clear_bar()


def track_progress[Item](
    items: Iterable[Item], description: str, total: float | None = None
) -> Iterator[Item]:
    """Iterate with a progress bar.

    Parameters
    ----------
    items : iterable
        The items, each of which counts as one step.
    description : str
        The label of the bar.
    total : float, optional
        The item count, if `items` has no length.

    Yields
    ------
    object
        Each of `items`.
    """
    with show_progress(description, len(items) if isinstance(items, Sized) else total) as add_steps:
        for item in items:
            yield item
            add_steps()
