"""Builds `Estimates` from draws of an estimand's components, whichever method produced them."""

from collections.abc import Mapping
from importlib.metadata import version

import numpy as np
import pandas as pd

from fewruns.effects.diagnostics import compute_diagnostics
from fewruns.estimands.declarations import DEFAULT_LEVEL, Contrasts, Means, TopK
from fewruns.estimands.estimability import Estimability
from fewruns.estimands.functionals import Functionals
from fewruns.estimands.intervals import compute_inflation, compute_intervals, compute_ranks
from fewruns.estimands.result import Estimates
from fewruns.estimands.sampling import ComponentDraws
from fewruns.numerics import Bools

_MAX_DIAGNOSED_ROW_COUNT = 500


def summarise_draws(
    functionals: Functionals,
    draws: ComponentDraws,
    *,
    level: float = DEFAULT_LEVEL,
    estimability: Estimability | None = None,
    details: Mapping[str, object] | None = None,
) -> Estimates:
    """Tabulate the estimates and their intervals.

    Rows that `estimability` rejects get missing values. `details` are the summary's lines on the data and the
    method, such as the formula, family, rules and seed.
    """
    estimand = functionals.estimand
    is_estimable, notes = estimability or Estimability(np.ones(len(functionals), dtype=bool), ())
    rows = np.flatnonzero(is_estimable)
    combination = functionals.combination[rows]
    stride = 1 + len(rows) // (_MAX_DIAGNOSED_ROW_COUNT + 1)
    diagnostics = compute_diagnostics((combination[::stride] @ draws.values.T).T, draws.chain_count)
    sizes = diagnostics.effective_sample_size
    inflation = compute_inflation(level, float(np.median(sizes)) if len(rows) else len(draws.values))

    table = pd.DataFrame(compute_intervals(draws.values, combination, level, inflation), index=rows)
    if not isinstance(estimand, Contrasts):
        table = table.drop(columns=["simultaneous_lower", "simultaneous_upper"])
    if isinstance(estimand, Means | TopK):
        table[["lower", "upper"]] = table[["lower", "upper"]].clip(*draws.response_range)
        table = _add_ranks(table, estimand, draws, is_estimable, level, inflation)
    table = functionals.labels.join(table)
    if isinstance(estimand, TopK):
        table = table.sort_values("estimate", ascending=estimand.lowest, kind="stable", ignore_index=True)
    return Estimates(
        estimand=estimand,
        table=table,
        generalise_to=functionals.generalise_to,
        level=level,
        r_hat=float(diagnostics.r_hat.max()) if len(rows) else np.nan,
        effective_sample_size=float(sizes.min()) if len(rows) else np.nan,
        converged=diagnostics.is_converged,
        details={**(details or {}), "draws": len(draws.values), "fewruns version": version("fewruns")},
        notes=(*notes, *functionals.notes),
        has_user_rows=functionals.has_user_rows,
    )


def _add_ranks(
    table: pd.DataFrame,
    estimand: Means | TopK,
    draws: ComponentDraws,
    is_estimable: Bools,
    level: float,
    inflation: float,
) -> pd.DataFrame:
    """Add the rank columns. The components of `Means` and `TopK` are their rows."""
    sign, k = (-1 if estimand.lowest else 1, estimand.k) if isinstance(estimand, TopK) else (1, 1)
    lower, upper, probabilities = compute_ranks(sign * draws.values[:, is_estimable], k, level, inflation)
    table = table.assign(rank_lower=lower, rank_upper=upper)
    return table.assign(top_k_probability=probabilities) if isinstance(estimand, TopK) else table
