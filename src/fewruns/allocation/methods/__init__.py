"""The methods of `Allocation.solve`. Each improves a random, non-singular incumbent."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fewruns.allocation.methods.connectivity import connect_incumbent
from fewruns.allocation.methods.exchange import run_exchange_method
from fewruns.allocation.methods.prediction import run_structured_auto_method, run_structured_exact_method
from fewruns.allocation.methods.sampling import run_pool_method, run_random_method, run_sample_method
from fewruns.allocation.search.context import SearchContext
from fewruns.solving import ProblemKind
from fewruns.status import DeadlineExceeded


@dataclass(frozen=True)
class AllocationMethod:
    """A search function, and the kinds of subproblem that it can pass to a requested solver."""

    run_search: Callable[[SearchContext], None]
    problem_kinds: tuple[ProblemKind, ...]


def _run_and_connect(run_search: Callable[[SearchContext], None], search: SearchContext) -> None:
    """Run a search, and connect its design if there are no covariates, even after a timeout or Ctrl-C."""
    try:
        run_search(search)
    except DeadlineExceeded, KeyboardInterrupt:
        connect_incumbent(search, use_milp=False)
        raise
    connect_incumbent(search)


METHODS = {
    "auto": AllocationMethod(partial(_run_and_connect, run_structured_auto_method), ("conic", "milp")),
    "exchange": AllocationMethod(partial(_run_and_connect, run_exchange_method), ("milp",)),
    "pool": AllocationMethod(partial(_run_and_connect, run_pool_method), ("milp",)),
    "sample": AllocationMethod(partial(_run_and_connect, run_sample_method), ("conic", "milp")),
    "exact": AllocationMethod(
        partial(_run_and_connect, run_structured_exact_method), ("mixed-integer conic", "milp")
    ),
    "random": AllocationMethod(run_random_method, ("milp",)),
}
