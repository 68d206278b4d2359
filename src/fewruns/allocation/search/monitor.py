"""Early termination of a search, by its deadline or by Ctrl-C."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fewruns.reports import show_progress
from fewruns.status import Deadline, DeadlineExceeded, TerminationReason


class SearchMonitor:
    """Stops a search at its deadline and records the reason. Each poll advances the progress bar."""

    def __init__(self, deadline: Deadline) -> None:
        self.deadline = deadline
        self.termination_reason: TerminationReason = "completed"
        self._advance_progress: Callable[..., None] = lambda status="": None

    @contextmanager
    def catch_termination(self) -> Iterator[None]:
        """Run a block with a progress bar, and record a timeout or Ctrl-C instead of propagating it."""
        try:
            with show_progress("Planning") as self._advance_progress:
                yield
        except DeadlineExceeded:
            self.termination_reason = "time_limit"
        except KeyboardInterrupt:
            self.termination_reason = "interrupted"

    def poll_deadline(self) -> None:
        """Raise `DeadlineExceeded` if the time limit has passed."""
        self._advance_progress()
        self.deadline.raise_if_expired()

    def poll_remaining_seconds(self) -> float | None:
        """Poll the deadline, and return the time limit for a solver call; None if there is no limit."""
        self.poll_deadline()
        return self.deadline.get_remaining_seconds()

    def poll_relaxation_deadline(self) -> bool:
        """Return whether the relaxation must stop: it gets half of the time limit, so that rounding can run.

        The plan then depends on the clock, so the termination reason becomes "time_limit".
        """
        is_expired = self.deadline.elapsed_seconds > self.deadline.time_limit / 2
        if is_expired:
            self.termination_reason = "time_limit"
        return is_expired

    def report_tree(self, node_count: int, gap: float) -> None:
        """Show the node count and the gap of a branch and bound beside the progress bar."""
        self._advance_progress(status=f"{node_count:,} nodes, gap {gap:.2%}")
