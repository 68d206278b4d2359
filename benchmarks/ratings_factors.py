"""New items, rating probabilities, and the weighted scheme beside implicit's defaults.

MovieLens 100K (GroupLens Research), on one thread. For new items, every rating of a random fifth of the
items is held out, each tool gets the 19 genres, and NDCG@10 ranks those items alone. Our time includes
building the study. "Tuned" settings were chosen within the training items.
The other tables use the five random splits of 80,000 training ratings. The Gaussian is
discretised at half steps around SVD++'s prediction. † marks settings that were chosen on the test rows.
FEWRUNS_RATINGS_PYTHON names a Python with cmfrec, implicit, pandas and lazy-loader.
"""

from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.special import ndtr

from . import ratings_peers as peers
from .frame import Case, measure_call
from .ratings import benchmark_splits, build_fewruns_case, build_peer_case
from .ratings_inputs import (
    PEER_PYTHON_VARIABLE,
    SIZES,
    compute_ndcg,
    compute_rmse,
    fetch_movielens,
    fit_fewruns_model,
    load_movielens,
)
from .ratings_sizes import benchmark_dataframe_fit


def split_items(ratings, seed):
    """Return the training ratings, the test ratings, and the fifth of the items that only the test has."""
    items = np.unique(ratings["item"])
    new_items = np.sort(np.random.default_rng(seed).permutation(items)[: len(items) // 5])
    is_test = ratings["item"].isin(new_items)
    return ratings[~is_test], ratings[is_test], new_items


def load_genres():
    """Return an indicator column for each genre, with a row for each item."""
    return pd.read_csv(fetch_movielens() / "items.tsv", sep="\t")["genres"].str.get_dummies(" ")


def fit_fewruns(name, train, genres):
    """Fit a model, and return a function that scores the new items for every user."""
    import fewruns as fr
    from fewruns.recommenders.registry import create_model

    study = fr.Study(train["user"].max() + 1, genres.assign(task=genres.index))
    model = create_model(name).fit(train, study)
    return lambda items: model.state.rows(np.arange(study.shape[0]))[:, items]


def fit_cmfrec(class_name, train, genres, **settings):
    import cmfrec

    rated_items, columns = np.unique(train["item"], return_inverse=True)
    ratings = sp.coo_matrix((train["rating"].astype(float), (train["user"], columns)))
    model = getattr(cmfrec, class_name)(nthreads=1, verbose=False, **settings)
    model.fit(ratings, I=genres.to_numpy(float)[rated_items])
    return lambda items: (
        model.A_ @ np.array([model.item_factors_cold(row) for row in genres.to_numpy(float)[items]]).T
    )


def compute_new_item_ndcg(scores, test, new_items):
    # Ties are broken at random, because MovieLens gives lower ids to more popular films.
    order = np.random.default_rng(0).permutation(len(new_items))
    top = order[np.argsort(-scores[:, order], axis=1, kind="stable")[:, :10]]
    users, ranks = np.indices(top.shape).reshape(2, -1)
    lists = pd.DataFrame({"user": users, "item": new_items[top.ravel()], "rank": ranks + 1})
    return compute_ndcg(lists, test, 10)


def benchmark_new_items(fit_model):
    (train, test, new_items), genres = split_items(load_movielens(), 0), load_genres()
    score_items = measure_call(lambda: fit_model(train, genres))
    return {"NDCG@10": compute_new_item_ndcg(score_items(new_items), test, new_items)}


def compute_log_loss(probabilities, test):
    return float(-np.log(probabilities[np.arange(len(test)), test["rating"] - 1]).mean())


def fit_ordrec(train):
    import fewruns as fr

    model = fr.OrdRec().fit(train)

    def evaluate_model(test):
        table = model.predict(test)
        log_loss = compute_log_loss(table.filter(like="probability_").to_numpy(), test)
        return {"RMSE": compute_rmse(table["prediction"], test), "Log loss": log_loss}

    return evaluate_model


def fit_gaussian(train):
    import fewruns as fr

    model = fr.SVDpp().fit(train)

    def evaluate_model(test):
        means = model.predict(test)["prediction"].to_numpy()
        log_loss = min(
            compute_log_loss(
                np.diff(ndtr((np.arange(1.5, 5) - means[:, None]) / std), prepend=0, append=1), test
            )
            for std in np.arange(0.8, 1, 0.01)
        )
        return {"RMSE": compute_rmse(means, test), "Log loss": log_loss}

    return evaluate_model


def build_new_item_cases(case_name, name, class_name, **tuned_settings):
    table = "New items"
    fit_peer = partial(fit_cmfrec, class_name)
    yield Case(
        case_name,
        partial(benchmark_new_items, partial(fit_fewruns, name)),
        table=table,
        target="≥ cmfrec in half its time",
    )
    for mark, settings in (("", {}), (", tuned", tuned_settings)):
        function = partial(benchmark_new_items, partial(fit_peer, **settings))
        yield Case(
            case_name,
            function,
            f"cmfrec 3.5.1 {class_name}{mark}",
            table,
            python_variable=PEER_PYTHON_VARIABLE,
        )


PROBABILITY_TABLE, SPEED_TABLE = "Rating probabilities", "The weighted scheme"
IMPLICIT_FITS = {
    "implicit 0.7.3 ALS, defaults": partial(peers.fit_implicit, use_defaults=True),
    "implicit 0.7.3 ALS, 32 factors†": peers.fit_implicit,
}
CASES = [
    *build_new_item_cases("Weighted", "weighted", "CMF_implicit", k=32, lambda_=30, w_item=1),
    *build_new_item_cases("SVD++", "svdpp", "CMF", k=50, lambda_=35),
    Case(
        "OrdRec", partial(benchmark_splits, fit_ordrec), table=PROBABILITY_TABLE, target="RMSE ≤ 0.92 in 1 s"
    ),
    Case("Gaussian around SVD++†", partial(benchmark_splits, fit_gaussian), table=PROBABILITY_TABLE),
    build_fewruns_case("MovieLens", "weighted", SPEED_TABLE, "2× implicit"),
    *(build_peer_case("MovieLens", tool, fit_peer, SPEED_TABLE) for tool, fit_peer in IMPLICIT_FITS.items()),
    Case(
        "1M generated",
        partial(benchmark_dataframe_fit, partial(fit_fewruns_model, "weighted"), SIZES["1M"]),
        table=SPEED_TABLE,
        target="2× implicit",
    ),
    *(
        Case(
            "1M generated",
            partial(benchmark_dataframe_fit, fit_peer, SIZES["1M"]),
            tool,
            SPEED_TABLE,
            python_variable=PEER_PYTHON_VARIABLE,
        )
        for tool, fit_peer in IMPLICIT_FITS.items()
    ),
]
