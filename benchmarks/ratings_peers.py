"""Other packages' models. Each function fits a DataFrame, and returns a function that scores a test table."""

import numpy as np
import scipy.sparse as sp

from .ratings_inputs import build_top_lists, compute_ndcg, compute_rmse


def fit_cmfrec(train):
    from cmfrec import CMF

    table = train.set_axis(["UserId", "ItemId", "Rating"], axis=1)
    model = CMF(k=50, add_implicit_features=True, nthreads=1, verbose=False).fit(table)
    return lambda test: {"RMSE": compute_rmse(np.clip(model.predict(test["user"], test["item"]), 1, 5), test)}


def fit_surprise(train):
    from surprise import Dataset, Reader, SVDpp

    model = SVDpp(n_factors=50, n_epochs=25, random_state=0)
    model.fit(Dataset.load_from_df(train, Reader(rating_scale=(1, 5))).build_full_trainset())
    return lambda test: {
        "RMSE": compute_rmse([prediction.est for prediction in model.test(test.to_numpy().tolist())], test)
    }


def fit_implicit(train, use_defaults=False):
    from implicit.cpu.als import AlternatingLeastSquares

    settings = {} if use_defaults else {"factors": 32, "regularization": 30.0}
    model = AlternatingLeastSquares(**settings, num_threads=1, random_state=0)
    model.fit(sp.csr_matrix(_build_rating_matrix(train)), show_progress=False)
    return lambda test: _evaluate_ranking(model.user_factors[:1_000] @ model.item_factors.T, train, test)


def fit_reference_ease(train, penalty=6_000):
    ratings = _build_rating_matrix(train)
    inverse = np.linalg.inv((ratings.T @ ratings).toarray() + penalty * np.eye(ratings.shape[1]))
    weights = np.eye(len(inverse)) - inverse / inverse.diagonal()
    return lambda test: _evaluate_ranking(ratings[:1_000] @ weights, train, test)


def _build_rating_matrix(train):
    return sp.csr_array((train["rating"].astype(float), (train["user"], train["item"])))


def _evaluate_ranking(scores, train, test):
    return {"NDCG@5": compute_ndcg(build_top_lists(scores, train), test)}
