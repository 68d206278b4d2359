"""The methods of `Allocation.solve` under a linear criterion."""

from fewruns.allocation.methods import METHODS, AllocationMethod
from fewruns.allocation.search.context import SearchContext
from fewruns.allocation.search.min_cost import solve_min_cost


def run_milp_method(search: SearchContext) -> None:
    """Solve the MILP to optimality."""
    solve_min_cost(search)


MILP_METHOD = AllocationMethod(run_milp_method, ("milp",))

# The relaxation is an LP, so no method has a step for a conic solver.
LINEAR_METHODS = {
    name: AllocationMethod(method.run_search, ("milp",)) for name, method in METHODS.items()
} | {
    "auto": MILP_METHOD,
    "exchange": MILP_METHOD,
    "exact": MILP_METHOD,
}
