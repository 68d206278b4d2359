"""Optimality criteria, for the `criterion` and `secondary` arguments of `Allocation`."""

from fewruns.allocation.criteria import A, Criterion, D, G, I, Prediction, V
from fewruns.allocation.linear_criteria import TotalCost, TotalScore
from fewruns.allocation.targeting import EstimandVariance

__all__ = ["A", "Criterion", "D", "EstimandVariance", "G", "I", "Prediction", "TotalCost", "TotalScore", "V"]
