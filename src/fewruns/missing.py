"""Schemes by which `SVDpp` learns from missing ratings."""

from fewruns.recommenders.models.svdpp.schemes import NeighbourSample, RandomSample, Scheme, Weighted

__all__ = ["NeighbourSample", "RandomSample", "Scheme", "Weighted"]
