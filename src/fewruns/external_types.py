"""Aliases of third-party types that are slow to import or cannot be subscripted at run time.

A `type` alias is evaluated lazily, so `inspect.signature` works on public functions annotated with these.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import cvxpy as cp
    import pandas as pd
    import pyomo.environ as pyo
    from matplotlib.figure import Figure

type CvxpyProblem = cp.Problem
type PyomoModel = pyo.ConcreteModel
type PyomoVariable = pyo.Var
type MatplotlibFigure = Figure
type FloatSeries = pd.Series[float]
