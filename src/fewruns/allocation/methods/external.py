"""The design in a solution that was computed outside fewruns."""

from typing import Any, cast

import numpy as np

from fewruns.allocation.search.context import SearchContext
from fewruns.data.selection import Where
from fewruns.data.study import Study
from fewruns.errors import InputError

_INTEGRALITY_TOLERANCE = 1e-4


def extract_design(study: Study, solved: Any, search: SearchContext) -> Where:
    """Return the binary z of a Pyomo model, a CVXPY problem or a float matrix; any other input unchanged.

    The z of a model satisfies every constraint of that model.
    """
    # Models are recognised by attribute, so that only the library in use is imported.
    if hasattr(solved, "component_objects"):
        from fewruns.allocation.formulations.pyomo_model import get_solution, validate_solution

        values = get_solution(study, solved)
        validate_solution(solved)
    elif hasattr(solved, "var_dict"):
        from fewruns.allocation.methods.extended_problem import round_extended_solution

        values = search.constraints.build_mask(round_extended_solution(search, solved)).astype(float)
    elif isinstance(solved, np.ndarray) and solved.dtype.kind == "f" and solved.shape == study.shape:
        values = solved
    else:
        return cast(Where, solved)
    if not (np.abs(values - values.round()) <= _INTEGRALITY_TOLERANCE).all():
        raise InputError("z is fractional.", "Solve with binary z, or pass the solved CVXPY problem itself.")
    return values.round().reshape(study.shape)
