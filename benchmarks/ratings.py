"""Recommending on MovieLens.

MovieLens 100K (GroupLens Research), shuffled with seeds 0 to 4: 80,000 ratings to train and 20,000 to
test. Accuracy is the mean of the five splits, and time is for the first, from a DataFrame on one thread.
NDCG@5 ranks all unseen items. † marks settings that were chosen on the test rows, which flatters them.
FEWRUNS_RATINGS_PYTHON names a Python with cmfrec, scikit-surprise, implicit, pandas and lazy-loader.
"""

from functools import partial

import numpy as np
import pandas as pd

from . import ratings_peers as peers
from .frame import Case, measure_call
from .ratings_inputs import (
    PEER_PYTHON_VARIABLE,
    SPLIT_SEEDS,
    compute_ndcg,
    fit_fewruns_model,
    split_movielens,
)


def benchmark_splits(fit_model, seeds=SPLIT_SEEDS, warm_up=True):
    """Time `fit_model` on the first split, and average its metrics over all splits."""
    (train, test), *other_splits = map(split_movielens, seeds)
    metrics = [
        measure_call(lambda: fit_model(train), warm_up)(test),
        *(fit_model(train)(test) for train, test in other_splits),
    ]
    return pd.DataFrame(metrics).mean().to_dict()


def benchmark_recommend():
    import fewruns as fr

    model = fr.SVDpp().fit(split_movielens(0)[0])
    measure_call(lambda: model.recommend(5))
    return {}


def benchmark_tune():
    import fewruns as fr

    def fit_model(train):
        model = fr.tune(train)
        return lambda test: {"NDCG@5": compute_ndcg(model.recommend(5), test)}

    return benchmark_splits(fit_model, warm_up=lambda: fr.tune(split_movielens(0)[0][:500]))


def benchmark_oracle_ease():
    """Compute EASE's NDCG@5 with the penalty chosen on each split's test rows."""

    def compute_best_ndcg(train, test):
        return max(
            peers.fit_reference_ease(train, penalty)(test)["NDCG@5"] for penalty in range(3_000, 8_001, 1_000)
        )

    return {"NDCG@5": np.mean([compute_best_ndcg(*split_movielens(seed)) for seed in SPLIT_SEEDS])}


def build_fewruns_case(name, model, table, target="", **settings):
    return Case(
        name,
        partial(benchmark_splits, partial(fit_fewruns_model, model, **settings)),
        table=table,
        target=target,
    )


def build_peer_case(name, tool, fit_model, table, **options):
    return Case(
        name,
        partial(benchmark_splits, fit_model, **options),
        tool,
        table,
        python_variable=PEER_PYTHON_VARIABLE,
    )


RATING_TABLE, RANKING_TABLE = "Predicting ratings", "Top-5 lists"
SVDPP_CASE_NAME = "SVD++, 50 factors, 25 epochs"
CASES = [
    build_fewruns_case(SVDPP_CASE_NAME, "svdpp", RATING_TABLE, "RMSE ≤ 0.91"),
    build_peer_case(SVDPP_CASE_NAME, "cmfrec 3.5.1", peers.fit_cmfrec, RATING_TABLE),
    build_peer_case(
        SVDPP_CASE_NAME,
        "Surprise 1.1.5, one split",
        peers.fit_surprise,
        RATING_TABLE,
        seeds=[0],
        warm_up=False,
    ),
    Case("Its top-5 lists for all users", benchmark_recommend, table=RATING_TABLE, target="0.05 s"),
    build_fewruns_case("Most popular", "popular", RANKING_TABLE),
    build_fewruns_case("Weighted", "weighted", RANKING_TABLE, "≥ 0.35 in 1 s"),
    build_fewruns_case("Weighted, 32 numbers a user", "weighted", RANKING_TABLE, factors=30),
    build_peer_case("Weighted, 32 numbers a user", "implicit 0.7.3 ALS†", peers.fit_implicit, RANKING_TABLE),
    build_fewruns_case("Random sample", "random-sample", RANKING_TABLE, "≥ 0.35 in 1 s"),
    build_fewruns_case("Neighbour sample", "neighbour-sample", RANKING_TABLE, "≥ 0.24 in 1 s"),
    build_fewruns_case("EASE", "ease", RANKING_TABLE),
    Case("EASE", partial(benchmark_splits, peers.fit_reference_ease), "NumPy, λ = 6,000†", RANKING_TABLE),
    Case("Tuned", benchmark_tune, table=RANKING_TABLE, target="≥ EASE† in 60 s", timeout=900),
    Case("Tuned", benchmark_oracle_ease, "EASE, each split's best λ†", RANKING_TABLE),
]
