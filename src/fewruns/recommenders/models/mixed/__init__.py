"""The default predictor: a Bayesian mixed model with a low-rank term, fitted by Gibbs sampling."""

from fewruns.recommenders.models.mixed.model import MixedModel

__all__ = ["MixedModel"]
