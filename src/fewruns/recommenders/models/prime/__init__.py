"""The allocation paper's recommender: a low-rank matrix plus a sparse regression, fitted by ADMM."""

from fewruns.recommenders.models.prime.model import PRIME

__all__ = ["PRIME"]
