"""Inputs and metrics shared by every tool in the ratings suites. Peers' environments also import this."""

import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from .frame import find_shared_data
from .frame.cases import REPOSITORY_ROOT

PEER_PYTHON_VARIABLE = "FEWRUNS_RATINGS_PYTHON"
SPLIT_SEEDS = range(5)
SIZES = {
    "100k": (1_000, 2_000, 100_000),
    "1M": (10_000, 6_000, 1_000_000),
    "10M": (100_000, 20_000, 10_000_000),
}


def fetch_movielens():
    """Return the directory of MovieLens 100K, downloading it on first use."""
    return Path(subprocess.check_output([find_shared_data("get-movielens")], text=True).strip())


@cache
def load_movielens():
    """Load MovieLens 100K, by GroupLens Research, with zero-based ids."""
    table = pd.read_csv(
        fetch_movielens() / "u.data", sep="\t", names=["user", "item", "rating"], usecols=[0, 1, 2]
    )
    return table - [1, 1, 0]


def split_movielens(seed):
    """Shuffle the ratings into 80,000 training rows and 20,000 test rows."""
    rows = load_movielens().iloc[np.random.default_rng(seed).permutation(100_000)]
    return rows[:80_000], rows[80_000:]


def generate_split(user_count, item_count, rating_count):
    """Generate `rating_count` training ratings, and hold out a fifth of the first 1,000 users' ratings."""
    sys.path.append(str(REPOSITORY_ROOT / "src"))  # A peer's environment does not have fewruns installed.
    from fewruns.experiments.generated_ratings import generate_ratings

    test_count = round(rating_count / 4 * min(1, 1_000 / user_count))
    table = generate_ratings(user_count, item_count, rating_count + test_count, rank=12, seed=2027)
    test = table[table["user"] < 1_000][:test_count]
    return table.drop(test.index).reset_index(drop=True), test


def compute_rmse(predictions, test):
    return float(np.sqrt(np.mean((np.asarray(predictions) - test["rating"].to_numpy()) ** 2)))


def compute_ndcg(lists, test, n=5):
    """Compute NDCG@n with gain 2^r − 1 from a table of user, item and rank, independently of fewruns."""
    test = test.assign(gain=2.0 ** test["rating"] - 1)
    ideal = test.assign(rank=test.groupby("user")["gain"].rank(method="first", ascending=False))

    def compute_dcg(ranked):
        top = ranked[ranked["rank"] <= n]
        return (top["gain"] / np.log2(1 + top["rank"])).groupby(top["user"]).sum()

    return float((compute_dcg(lists.merge(test, on=["user", "item"])) / compute_dcg(ideal)).fillna(0).mean())


def build_top_lists(scores, train):
    """Return top-5 lists of unobserved items, from the first users' scores for every item."""
    observed = train[train["user"] < len(scores)]
    scores[observed["user"], observed["item"]] = -np.inf
    top = np.argsort(-scores, axis=1)[:, :5]
    users, ranks = np.indices(top.shape).reshape(2, -1)
    return pd.DataFrame({"user": users, "item": top.ravel(), "rank": ranks + 1})


def fit_fewruns_model(name, train, **settings):
    """Fit a model, and return a function that scores a test table."""
    from fewruns.recommenders.registry import create_model

    return partial(evaluate_fewruns_model, create_model(name, **settings).fit(train))


def evaluate_fewruns_model(model, test):
    if model.state.is_ranking_only:
        return {"NDCG@5": compute_ndcg(model.recommend(5, users=test["user"]), test)}
    return {"RMSE": compute_rmse(model.predict(test)["prediction"], test)}
