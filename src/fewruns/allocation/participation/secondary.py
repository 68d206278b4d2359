"""Choose the participants for a second objective, within the tolerance on the criterion."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from fewruns.allocation.objectives.linear import ConstrainedCost, LinearObjective
from fewruns.allocation.participation.model import ParticipationModel
from fewruns.allocation.participation.screening import is_small_model, iterate_designs_within
from fewruns.allocation.participation.swaps import swap_participants
from fewruns.allocation.resolved import SecondaryObjective
from fewruns.allocation.restrictions import Limits, Restriction
from fewruns.allocation.search.context import SearchContext
from fewruns.numerics import Ints


def find_secondary_designs(
    search: SearchContext, model: ParticipationModel, secondary: SecondaryObjective, method: str
) -> list[Ints]:
    """Return designs within the tolerance, one for each choice of participants that is worth solving."""
    criterion, costs, design = search.objective, secondary.objective.costs, search.incumbent.design
    limit = secondary.compute_limit(search.incumbent.value)
    cost_search = search.derive_search(ConstrainedCost(costs, criterion=criterion, limit=limit), design)
    designs = []
    with search.monitor.catch_termination():
        if search.monitor.termination_reason == "interrupted":
            raise KeyboardInterrupt
        if isinstance(criterion, LinearObjective):
            rows = sp.csr_array(criterion.costs[np.newaxis])
            level = Restriction("tolerance", rows=rows, row_limits=Limits.from_scalars(None, limit))
            solver, time_limit = search.solvers.select_solver("milp"), search.monitor.poll_remaining_seconds()
            restricted_model = replace(model, restrictions=(*model.restrictions, level))
            cheapest, _ = restricted_model.solve_milp(costs, solver=solver, time_limit=time_limit)
            cost_search.incumbent.update_design(cheapest)
        elif method == "exact" or is_small_model(model):
            for candidate in iterate_designs_within(
                search, model, limit, "exact" if method == "exact" else "auto"
            ):
                designs.append(candidate)  # One at a time, so that a timeout keeps those found.
        else:
            swap_participants(cost_search, model)
    return [cost_search.incumbent.design, *designs]
