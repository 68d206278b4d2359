"""The best value of a problem as a function of one rule's limit."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fewruns.allocation.charts import draw_frontier
from fewruns.allocation.participation.planning import solve_problem
from fewruns.allocation.plan import Plan
from fewruns.allocation.planner import SolveOptions
from fewruns.allocation.resolved import ResolvedProblem
from fewruns.allocation.rules import Rule
from fewruns.errors import InfeasibleError, InputError
from fewruns.reports import Report, Reportable
from fewruns.status import Deadline
from fewruns.validation import suggest_closest_match, validate_number


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Frontier(Reportable):
    """The value and the bound at each limit of a rule. `Allocation.compute_frontier` returns it.

    Attributes
    ----------
    table : pandas.DataFrame
        One row for each limit, in the requested order: `limit`, `value`, `bound`, `runs`, `status`, and
        `secondary_value` if the problem has a secondary objective. A limit without a plan has missing
        values and the status "infeasible", or "interrupted" if Ctrl-C preceded it.
    plans : tuple of Plan or None
        The plan of each row.
    rule_name, parameter : str
        The rule, and which of its parameters the limits replace.
    criterion_name : str
        The name of the criterion that `value` measures.
    notes : tuple of str
        The reason for each infeasible limit.
    """

    table: pd.DataFrame
    plans: tuple[Plan | None, ...]
    rule_name: str
    parameter: str
    criterion_name: str
    notes: tuple[str, ...]

    def report(self) -> Report:
        """Return the content that `print`, `plot` and `to_html` show.

        Returns
        -------
        Report
            The table, the notes and a chart of the value and the bound.
        """
        xlabel = f"{self.parameter} of {self.rule_name}"
        return Report(
            f"Criterion {self.criterion_name} against the {xlabel}",
            notes=self.notes,
            tables={"Frontier": self.table},
            charts={
                "Frontier": partial(
                    draw_frontier, table=self.table, xlabel=xlabel, ylabel=self.criterion_name
                )
            },
            printed_tables=["Frontier"],
        )


def compute_frontier(
    problem: ResolvedProblem, rule: Rule | str, limits: Iterable[float], options: SolveOptions
) -> Frontier:
    """Solve from the tightest limit to the loosest, so that each plan is a warm start for the next."""
    rule_index, limits = _find_rule_index(problem.rules, rule), _validate_limits(limits)
    parameters = _get_limit_parameters(problem.rules[rule_index])
    plans: list[Plan | None] = [None] * len(limits)
    statuses, notes = ["interrupted"] * len(limits), []
    for index in sorted(range(len(limits)), key=limits.__getitem__, reverse=parameters == ("min",)):
        variant = _replace_limit(problem, rule_index, dict.fromkeys(parameters, limits[index]))
        try:
            plan = solve_problem(variant, replace(options, deadline=Deadline(options.deadline.time_limit)))
        except InfeasibleError as error:
            statuses[index] = "infeasible"
            notes.append(f"At {limits[index]:,.10g}: {error.message}")
            continue
        except KeyboardInterrupt:
            break
        plans[index], statuses[index] = plan, plan.status
        if plan.termination_reason == "interrupted":
            break
        options = replace(options, initial_design=np.flatnonzero(plan.mask), repairs_initial_design=False)
    table = pd.DataFrame(
        {
            "limit": limits,
            "value": np.array([plan and plan.value for plan in plans], dtype=float),
            "bound": np.array([plan and plan.bound for plan in plans], dtype=float),
            "runs": [math.nan if plan is None else len(plan.table) for plan in plans],
            "status": statuses,
        }
    )
    if problem.secondary is not None:
        table["secondary_value"] = np.array([plan and plan.secondary_value for plan in plans], dtype=float)
    return Frontier(
        table=table,
        plans=tuple(plans),
        rule_name=str(problem.rules[rule_index]),
        parameter=" and ".join(parameters),
        criterion_name=problem.criterion_name,
        notes=tuple(notes),
    )


def _find_rule_index(rules: Sequence[Rule], rule: Rule | str) -> int:
    """Return the index of `rule`, or else of the first rule with the same `str`."""
    names = [str(candidate) for candidate in rules]
    if rule in rules:
        return rules.index(rule)
    if str(rule) in names:
        return names.index(str(rule))
    raise InputError(
        f"rule={rule!s} is not one of the problem's rules.",
        suggest_closest_match(str(rule), names) or "Pass one of the rules that were passed to Allocation.",
    )


def _get_limit_parameters(rule: Rule) -> tuple[str, ...]:
    """Return the parameters to vary: `limit`; `min` and `max` if they are equal; else `max`; else `min`."""
    minimum, maximum = getattr(rule, "min", None), getattr(rule, "max", None)
    if isinstance(maximum, int | float) and isinstance(minimum, int | float) and minimum == maximum:
        return "min", "max"
    for parameter in ("limit", "max", "min"):
        if getattr(rule, parameter, None) is not None:
            return (parameter,)
    raise InputError(f"rule={rule} has no limit to vary.", "Use a rule with limit, min or max.")


def _validate_limits(limits: object) -> list[float]:
    """Return a non-empty list of numbers. Infinity is valid: it removes an upper limit."""
    if isinstance(limits, str) or not isinstance(limits, Iterable) or not (values := list(limits)):
        raise InputError(f"limits={limits!r} must be a non-empty sequence of numbers.")
    return [
        math.inf if limit == math.inf else validate_number(limit, f"limits[{index}]")
        for index, limit in enumerate(values)
    ]


def _replace_limit(problem: ResolvedProblem, rule_index: int, arguments: dict[str, float]) -> ResolvedProblem:
    """Return the problem with new `arguments` for one rule."""
    rules: list[Any] = list(problem.rules)
    restrictions = list(problem.restrictions)
    rules[rule_index] = replace(rules[rule_index], **arguments)
    restrictions[rule_index] = rules[rule_index].compile(problem.study)
    return replace(problem, rules=tuple(rules), restrictions=tuple(restrictions))
