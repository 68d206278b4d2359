"""What a study estimates: `Means`, `Contrasts`, `Slopes` and `TopK`, and their `Estimates`."""

from fewruns.estimands.declarations import Contrasts, Estimand, Means, Slopes, TopK
from fewruns.estimands.parsing import parse_estimand
from fewruns.estimands.result import Estimates

__all__ = ["Contrasts", "Estimand", "Estimates", "Means", "Slopes", "TopK", "parse_estimand"]
