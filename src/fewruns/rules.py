"""Hard constraints on a plan, for the `rules` argument of `Allocation`."""

from fewruns.allocation.participation.rules import TaskCount, UserCount
from fewruns.allocation.rules import Budget, Custom, Forbid, PerTask, PerUser, Quota, Require, Rule

__all__ = [
    "Budget",
    "Custom",
    "Forbid",
    "PerTask",
    "PerUser",
    "Quota",
    "Require",
    "Rule",
    "TaskCount",
    "UserCount",
]
