"""Build a problem's constraints from its run count, balance and rules, with one feasible design."""

from collections.abc import Sequence
from dataclasses import dataclass

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.feasibility.balance import (
    Balance,
    build_balance_restriction,
    compute_balance_limits,
    describe_widening,
    generate_relaxed_widenings,
    reduce_imbalance,
    widen_by_bounds,
    widen_to_weights,
)
from fewruns.allocation.feasibility.conflicts import build_infeasibility_error, format_restriction_names
from fewruns.allocation.feasibility.construction import (
    build_total_restriction,
    find_design_near,
    find_design_quickly,
    find_feasible_design,
    find_largest_design,
)
from fewruns.allocation.feasibility.elastic import minimise_violation, proves_infeasibility
from fewruns.allocation.restrictions import Limits, Restriction
from fewruns.data.study import Study
from fewruns.errors import InfeasibleError
from fewruns.numerics import Ints
from fewruns.status import Deadline

__all__ = ["Balance", "FeasibleSet", "build_feasible_set"]


@dataclass(frozen=True, eq=False)
class FeasibleSet:
    """The constraints, their source restrictions, one feasible design, and notes for the summary."""

    constraints: Constraints
    restrictions: Sequence[Restriction]
    design: Ints
    notes: tuple[str, ...]


def build_feasible_set(
    study: Study,
    rules: Sequence[Restriction],
    done_count: int,
    run_count: int | None,
    balance: Balance,
    deadline: Deadline | None = None,
) -> FeasibleSet:
    """Fix the run count, and widen the balance limits until `rules`, the hard constraints, are feasible.

    Only the search for a feasible design, or for a proof that there is none, continues after `deadline`.
    """
    deadline, notes = deadline or Deadline(), [note for rule in rules for note in rule.notes]
    rule_constraints, known_design = Constraints.from_restrictions(study.shape, rules), None
    if run_count is None:
        if (largest := find_largest_design(rule_constraints, deadline)) is None:
            raise build_infeasibility_error(study, rules, done_count, deadline)
        known_design, size_bound = largest
        run_count = len(known_design) - done_count
        notes.append(_describe_run_count(rules, run_count, size_bound - done_count))
    design_size = done_count + run_count
    total = build_total_restriction(design_size, design_size)
    hard_constraints = rule_constraints.restrict_counts(total)
    target_limits = compute_balance_limits(study.shape, rules, design_size, balance)
    if hard_constraints.is_contradictory:
        solution = None
    elif balance is None:
        design = find_feasible_design(hard_constraints) if known_design is None else known_design
        solution = None if design is None else (design, target_limits)
    else:
        solution = _find_balanced_design(hard_constraints, target_limits, known_design, deadline)
    if solution is None:
        raise build_infeasibility_error(study, [*rules, total], done_count, deadline)
    design, limits = solution
    balance_restriction = build_balance_restriction(limits, study.shape)
    return FeasibleSet(
        hard_constraints.restrict_counts(balance_restriction),
        [*rules, total, balance_restriction],
        design,
        (*notes, *describe_widening(target_limits, limits, hard_constraints)),
    )


def _find_balanced_design(
    hard_constraints: Constraints, target_limits: Limits, known_design: Ints | None, deadline: Deadline
) -> tuple[Ints, Limits] | None:
    """Return a design and the widened balance limits that it satisfies; None if the rules are infeasible."""
    shape = hard_constraints.shape

    def apply_balance(limits: Limits) -> Constraints:
        return hard_constraints.restrict_counts(build_balance_restriction(limits, shape))

    limits = widen_by_bounds(target_limits, hard_constraints)
    if (design := find_design_quickly(apply_balance(limits))) is not None:
        return design, limits
    for relaxation, wider_limits in generate_relaxed_widenings(limits, hard_constraints):
        if not relaxation.has_violation:
            design = find_design_near(apply_balance(wider_limits), relaxation.weights)
        elif proves_infeasibility(minimise_violation(hard_constraints)):
            return None
        if design is not None or deadline.is_expired:
            break
    if design is None:
        design = find_design_quickly(hard_constraints, relaxation.weights)
    if design is None:
        design = find_feasible_design(hard_constraints) if known_design is None else known_design
    if design is None:
        return None
    design = reduce_imbalance(design, limits, hard_constraints, relaxation.bound, deadline)
    return design, widen_to_weights(limits, hard_constraints.build_mask(design).astype(float), shape)


def _describe_run_count(rules: Sequence[Restriction], run_count: int, bound: int) -> str:
    """Return the note for a run count that was maximised. Raise `InfeasibleError` if it is 0."""
    if not run_count:
        raise InfeasibleError(
            f"The maximum number of new runs under {format_restriction_names(rules)} is 0.", "Relax a rule."
        )
    if run_count < bound:
        return f"runs={run_count:,} is the maximum that was found; the rules allow at most {bound:,}."
    return f"runs={run_count:,} is the maximum that the rules allow."
