"""Tightening of a node's limits, from the rows and from the reduced costs."""

import numpy as np

from fewruns.allocation.search.branch_and_bound.program import LOWER, UPPER, IntegerProgram
from fewruns.numerics import Floats, Ints, compile_without_refcounts


@compile_without_refcounts
def compute_activity_range(program: IntegerProgram, limits: Floats, row: int) -> tuple[float, float]:
    """Compute the minimum and the maximum of `row` over the variables' limits."""
    minimum = maximum = 0.0
    for entry in range(program.row_starts[row], program.row_starts[row + 1]):
        at_lower = program.coefficients[entry] * limits[LOWER, program.columns[entry]]
        at_upper = program.coefficients[entry] * limits[UPPER, program.columns[entry]]
        minimum += min(at_lower, at_upper)
        maximum += max(at_lower, at_upper)
    return minimum, maximum


@compile_without_refcounts
def propagate_limits(program: IntegerProgram, limits: Floats) -> bool:
    """Tighten `limits` in place until no row implies more. Return False if a row cannot be satisfied."""
    variable_count, has_changed = len(program.vectors), True
    while has_changed:
        has_changed = False
        for row in range(len(program.is_count_row)):
            entity, tolerance = variable_count + row, program.row_tolerances[row]
            minimum, maximum = compute_activity_range(program, limits, row)
            max_increase = limits[UPPER, entity] + tolerance - minimum
            max_decrease = maximum + tolerance - limits[LOWER, entity]
            if max_increase < 0 or max_decrease < 0:
                return False
            if program.is_count_row[row]:
                limits[LOWER, entity] = max(limits[LOWER, entity], minimum)
                limits[UPPER, entity] = min(limits[UPPER, entity], maximum)
            for entry in range(program.row_starts[row], program.row_starts[row + 1]):
                variable, coefficient = program.columns[entry], program.coefficients[entry]
                lower, upper = limits[LOWER, variable], limits[UPPER, variable]
                if abs(coefficient) * (upper - lower) > min(max_increase, max_decrease):
                    above_lower = (max_increase if coefficient > 0 else max_decrease) / abs(coefficient)
                    below_upper = (max_decrease if coefficient > 0 else max_increase) / abs(coefficient)
                    limits[UPPER, variable] = min(upper, lower + np.floor(above_lower))
                    limits[LOWER, variable] = max(lower, upper - np.floor(below_upper))
                    if limits[LOWER, variable] > limits[UPPER, variable]:
                        return False
                    has_changed |= limits[UPPER, variable] - limits[LOWER, variable] < upper - lower
    return True


@compile_without_refcounts
def fix_by_reduced_costs(limits: Floats, variables: Ints, reduced_costs: Floats, gap: float) -> None:
    """Remove the values of `variables` that would raise the dual bound by more than `gap`."""
    for index in range(len(variables)):
        variable, cost = variables[index], reduced_costs[index]
        if cost > 0:
            limits[UPPER, variable] = min(
                limits[UPPER, variable], limits[LOWER, variable] + np.floor(gap / cost)
            )
        elif cost < 0:
            limits[LOWER, variable] = max(
                limits[LOWER, variable], limits[UPPER, variable] - np.floor(gap / -cost)
            )
