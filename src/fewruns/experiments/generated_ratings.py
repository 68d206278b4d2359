"""Synthetic ratings that are missing not at random."""

import numpy as np
import pandas as pd
from scipy.special import softmax

from fewruns.numerics import Floats, Ints
from fewruns.validation import validate_count, validate_number, validate_seed

_MAX_CLUSTER_COUNT = 40
_START_TIME = 1_735_689_600  # 2025-01-01
_SECONDS_PER_YEAR = 365 * 86_400


def generate_ratings(
    users: int,
    items: int,
    count: int,
    *,
    rank: int = 8,
    noise: float = 0.7,
    drift: float | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Generate ratings from 1 to 5 in which high ratings are more likely to be observed.

    The items' latent factors form clusters. A user selects a cluster by its affinity with the user's
    factors, and an item within it by popularity. The rating is the sum of a user bias, an item bias, the
    product of the factors and Gaussian noise, rounded and clipped.

    Parameters
    ----------
    users, items : int
        The numbers of users and of items.
    count : int
        The number of ratings. It is capped at half the number of cells.
    rank : int, default 8
        The number of latent factors.
    noise : float, default 0.7
        The standard deviation of the noise.
    drift : float, optional
        Add a `time` column, of Unix seconds in one year. This fraction of the ratings, from 0 to 1, follow
        their item's release by a month on average. The others are at uniformly random times.
    seed : int, default 0
        The random seed.

    Returns
    -------
    pandas.DataFrame
        Columns `user`, `item` and `rating`, with distinct cells in random order.

    Examples
    --------
    >>> import fewruns as fr
    >>> fr.generate_ratings(users=50, items=30, count=600).shape
    (600, 3)
    """
    user_count, item_count = validate_count(users, "users"), validate_count(items, "items")
    rating_count = min(validate_count(count, "count"), user_count * item_count // 2)
    rank, noise = validate_count(rank, "rank"), validate_number(noise, "noise", minimum=0)
    rng = np.random.default_rng(validate_seed(seed))
    cluster_count = min(_MAX_CLUSTER_COUNT, max(1, item_count // 10))
    item_clusters = rng.permutation(item_count) % cluster_count
    centroids = rng.normal(size=(cluster_count, rank))
    item_factors = 0.8 * centroids[item_clusters] + 0.6 * rng.normal(size=(item_count, rank))
    user_factors = rng.normal(size=(user_count, rank)) / np.sqrt(rank)
    item_biases, user_biases = rng.normal(0, 0.4, item_count), rng.normal(0, 0.4, user_count)
    popularity = np.exp(item_biases + rng.normal(0, 1.1, item_count))

    logits = 1.5 * user_factors @ centroids.T + np.log(np.bincount(item_clusters, popularity))
    probabilities = softmax(logits, axis=1) * softmax(rng.normal(0, 0.8, user_count))[:, None]
    user, item = _sample_cells(probabilities, item_clusters, popularity, rating_count, rng)
    affinity = sum(user_factors[user, factor] * item_factors[item, factor] for factor in range(rank))
    ratings = 3 + user_biases[user] + item_biases[item] + 0.5 * affinity + rng.normal(0, noise, len(user))
    table = pd.DataFrame({"user": user, "item": item, "rating": np.clip(np.round(ratings), 1, 5)})
    if drift is not None:
        table["time"] = _sample_times(item, item_count, validate_number(drift, "drift", 0, 1), rng)
    return table


def _sample_times(items: Ints, item_count: int, drift: float, rng: np.random.Generator) -> Ints:
    """Sample the time of each rating. Delays wrap around the year, so that the total rate is constant."""
    years = rng.exponential(1 / 12, len(items))
    years += rng.random(item_count)[items]
    is_uniform = rng.random(len(items)) >= drift
    years[is_uniform] = rng.random(np.count_nonzero(is_uniform))
    return _START_TIME + (years % 1 * _SECONDS_PER_YEAR).astype(np.int64)


def _sample_cells(
    probabilities: Floats, item_clusters: Ints, popularity: Floats, count: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Sample `count` distinct (user, item) cells, given the joint `probabilities` of user and cluster."""
    item_count = len(item_clusters)
    cells = np.empty(0, np.int64)
    while len(cells) < count:
        draw_counts = rng.poisson(probabilities * max(1.3 * (count - len(cells)), 0.2 * count))
        batches = [cells]
        for cluster, user_draw_counts in enumerate(draw_counts.T):
            cluster_items = np.flatnonzero(item_clusters == cluster)
            weights = popularity[cluster_items]
            items = rng.choice(cluster_items, user_draw_counts.sum(), p=weights / weights.sum())
            batches.append(np.repeat(np.arange(len(draw_counts)), user_draw_counts) * item_count + items)
        cells = np.sort(np.concatenate(batches))
        cells = cells[np.diff(cells, prepend=-1) > 0]
    return np.divmod(rng.permutation(cells)[:count], item_count)
