"""Functions of counts and a design matrix, which need no problem object."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fewruns.data.ids import format_id
from fewruns.errors import InputError
from fewruns.external_types import FloatSeries
from fewruns.labelling.planning.budget import LabelBudget
from fewruns.labelling.planning.precision import RowPrecision
from fewruns.labelling.planning.water_filling import minimise_variance
from fewruns.labelling.populations.alignment import (
    ValuesById,
    get_row_indices,
    get_value_column,
    load_table_by_id,
    parse_non_negative_values,
)
from fewruns.labelling.populations.base import read_unit_values
from fewruns.labelling.populations.counts import CountsLike
from fewruns.labelling.populations.usage import Usage
from fewruns.labelling.sampling.sample import Sample
from fewruns.labelling.sampling.variance import compute_balancing_variables
from fewruns.numerics import Floats
from fewruns.validation import validate_positive


def items_to_label(counts: CountsLike, X: pd.DataFrame | ArrayLike, budget: int) -> Sample:
    """Select the items with the largest influence w = gᵀ(XᵀX)⁻¹g.

    Parameters
    ----------
    counts : sparse matrix, numpy.ndarray or DataFrame
        The counts, users × items.
    X : DataFrame or array_like
        The design matrix, users × terms.
    budget : int
        The number of items to select.

    Returns
    -------
    Sample
        The items in descending order of influence. They are not a probability sample, so `estimate`
        returns worst-case bounds for them and no confidence interval.

    Examples
    --------
    >>> from fewruns.labelling import items_to_label
    >>> list(items_to_label([[1, 6, 3], [1, 5, 4]], [[1], [1]], budget=2))
    [1, 2]
    """
    usage = Usage.from_matrix(counts, X)
    weights = (usage.regression.fitted_influence**2).sum(axis=1)
    order = np.argsort(-weights, kind="stable")
    top_indices = order[usage.regression.is_used[order]][: _compute_sample_size(budget, len(order))]
    probabilities = pd.Series(0.0, usage.items, name="probability")
    probabilities.iloc[top_indices] = 1.0
    table = pd.DataFrame({"wave": 1, "weight": 1.0}, usage.items[top_indices])
    coverage = float(weights[top_indices].sum() / weights.sum()) if weights.any() else 1.0
    return Sample(table, probabilities, usage.fingerprint, 1, float(len(top_indices)), coverage)


def pi_aopt_for_budget(counts: CountsLike, X: pd.DataFrame | ArrayLike, budget: float) -> FloatSeries:
    """Solve `LabelBudget` with its default settings.

    Parameters
    ----------
    counts : sparse matrix, numpy.ndarray or DataFrame
        The counts, users × items.
    X : DataFrame or array_like
        The design matrix, users × terms.
    budget : float
        The maximum number of labels.

    Returns
    -------
    pandas.Series
        The inclusion probabilities, indexed by item.

    Examples
    --------
    >>> from fewruns.labelling import pi_aopt_for_budget
    >>> pi_aopt_for_budget([[1, 6, 3], [1, 4, 5]], [[1], [1]], budget=1).round(2).tolist()
    [0.1, 0.5, 0.4]
    """
    return LabelBudget(Usage.from_matrix(counts, X), budget).solve().probabilities


def balanced_fixed_size(
    pi: FloatSeries | ArrayLike,
    g: pd.DataFrame | ArrayLike,
    budget: int,
    random_state: int | np.random.Generator | None = None,
) -> pd.Index:
    """Draw a balanced sample of fixed size by the cube method.

    Parameters
    ----------
    pi : Series or array_like
        Each item's inclusion probability. They are rescaled if they do not sum to `budget`.
    g : DataFrame or array_like
        The balancing variables, terms × items. A DataFrame is aligned with `pi` by its columns.
    budget : int
        The sample size.
    random_state : int or numpy.random.Generator, optional
        The random seed or generator.

    Returns
    -------
    pandas.Index
        The ids of the sampled items.

    Examples
    --------
    >>> from fewruns.labelling import balanced_fixed_size
    >>> len(balanced_fixed_size([0.5, 0.5, 0.5, 0.5], [[1, 2, 3, 4]], budget=2, random_state=0))
    2
    """
    # Deferred because it imports Numba.
    from fewruns.labelling.sampling.cube import draw_cube_sample

    items = pi.index if isinstance(pi, pd.Series) else pd.RangeIndex(np.size(pi))
    table = load_table_by_id(pi, "pi", "item", items)
    probabilities = parse_non_negative_values(table, get_value_column(table, "pi", "item"), "item", items)
    if probabilities.max() > 1 + 1e-9:
        item = format_id(items[int(probabilities.argmax())])
        raise InputError(f"pi is {probabilities.max():g} for item {item}; the maximum is 1.")
    costs, sample_size = np.ones(len(items)), _compute_sample_size(budget, len(items))
    probabilities = minimise_variance(probabilities**2, costs, np.zeros(len(items)), sample_size)
    variables = compute_balancing_variables(_parse_influence(g, items), probabilities)
    return items[draw_cube_sample(probabilities, costs, variables, np.random.default_rng(random_state))]


def row_se_min_labels(counts: CountsLike, eps2: ValuesById) -> FloatSeries:
    """Solve `RowPrecision` for a limit on the variance of each user's share.

    Parameters
    ----------
    counts : sparse matrix, numpy.ndarray, DataFrame or path
        The counts, as for `Usage`.
    eps2 : float, Series or array_like
        The maximum variance: one limit, or a limit for each user.

    Returns
    -------
    pandas.Series
        The inclusion probabilities, indexed by item.

    Examples
    --------
    >>> from fewruns.labelling import row_se_min_labels
    >>> row_se_min_labels([[1, 1, 1, 1]], eps2=0.25).round(2).tolist()
    [0.5, 0.5, 0.5, 0.5]
    """
    usage = Usage(counts)
    return RowPrecision(usage, np.sqrt(read_unit_values(usage, eps2, "eps2"))).solve().probabilities


def _compute_sample_size(budget: float, item_count: int) -> int:
    """Return `budget` rounded down, and at most `item_count`."""
    budget = validate_positive(budget, "budget")
    if budget < 1:
        raise InputError(f"budget={budget:g} is less than one label.", "Use at least 1.")
    return int(min(budget + 1e-9, item_count))


def _parse_influence(g: pd.DataFrame | ArrayLike, items: pd.Index) -> Floats:
    """Return `g` as items × terms, with unit-norm columns so that the terms' units do not matter."""
    matrix = np.atleast_2d(np.asarray(g, dtype=np.float64)).T
    if isinstance(g, pd.DataFrame):
        column_ids = load_table_by_id(pd.Series(0, g.columns), "g", "item", items)
        matrix = matrix[get_row_indices(column_ids, "item", items)]
    if len(matrix) != len(items) or not np.isfinite(matrix).all():
        raise InputError(
            f"g must contain finite numbers, with a column for each of the {len(items):,} items."
        )
    norms = np.linalg.norm(matrix, axis=0)
    return matrix / np.where(norms > 0, norms, 1.0)
