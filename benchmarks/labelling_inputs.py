"""Inputs for the labelling suites. It does not import fewruns, so fewlab's environment can load it."""

import runpy
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from .frame import find_shared_data
from .ratings_inputs import fetch_movielens


@dataclass(frozen=True)
class LabellingDataset:
    """A count matrix, with tables in its row and column order. `users` has no intercept column."""

    counts: sparse.csr_array
    users: pd.DataFrame
    labels: pd.DataFrame
    features: pd.DataFrame | None = None

    @classmethod
    def from_arrays(cls, counts, users, labels):
        """Build a data set with generated string ids."""
        users = users.set_axis(pd.Index([f"u{k}" for k in range(len(users))], name="user"))
        labels = labels.set_axis(pd.Index([f"i{k}" for k in range(len(labels))], name="item"))
        return cls(sparse.csr_array(counts), users, labels.astype(float))

    @classmethod
    def from_long_table(cls, long_table, users, labels, features=None):
        indices = users.index.get_indexer(long_table["user"]), labels.index.get_indexer(long_table["item"])
        counts = sparse.csr_array(
            (long_table["count"].to_numpy(float), indices), shape=(len(users), len(labels))
        )
        return cls(counts, users, labels.astype(float), features)

    def to_long_table(self):
        """Return one row of user, item and count per nonzero entry."""
        entries = self.counts.tocoo()
        ids = {"user": self.users.index[entries.row], "item": self.labels.index[entries.col]}
        return pd.DataFrame({**ids, "count": entries.data})

    def build_design_matrix(self):
        """Return the dummy-coded design matrix, with the intercept first."""
        dummies = pd.get_dummies(self.users, drop_first=True, dtype=float)
        return dummies.assign(const=1.0)[["const", *dummies.columns]]

    def compute_true_coefficients(self):
        """Return the coefficients with every item labelled, labels × terms."""
        shares = self.counts @ self.labels.to_numpy() / self.counts.sum(axis=1)[:, None]
        return np.linalg.lstsq(self.build_design_matrix().to_numpy(float), shares)[0].T


def generate_zipf_dataset(user_count, item_count):
    """Generate the reference case for web visits, with the generator in ../shared/cases.py."""
    generate_usage = runpy.run_path(str(find_shared_data().parent / "cases.py"))["zipf_usage"]
    counts, covariates, labels = generate_usage(user_count, item_count)
    return LabellingDataset.from_arrays(
        counts, covariates.drop(columns="const"), pd.DataFrame({"label": labels})
    )


def load_movielens_dataset():
    directory = fetch_movielens()
    long_table = pd.read_csv(
        directory / "u.data", sep="\t", names=["user", "item"], usecols=[0, 1], dtype=str
    )
    users = pd.read_csv(directory / "users.tsv", sep="\t", index_col="user", dtype={"user": str})
    genres = pd.read_csv(directory / "items.tsv", sep="\t", index_col="item", dtype=str)["genres"]
    labels = pd.DataFrame({genre: genres.str.contains(genre) for genre in ("Action", "Comedy", "Drama")})
    return LabellingDataset.from_long_table(long_table.assign(count=1), users[["age", "gender"]], labels)


def load_grocery_dataset():
    directory = find_shared_data("usage/grocery")
    users = pd.read_csv(directory / "users.csv", index_col="user", dtype=str)[["age", "household_size"]]
    items = pd.read_csv(directory / "items.csv", index_col="item")
    labels = pd.DataFrame({"Private": items["brand"] == "Private"})
    return LabellingDataset.from_long_table(
        pd.read_csv(directory / "counts.csv"), users, labels, items[["product_category"]]
    )


def generate_purchases(user_count, item_count, purchases_per_user=100, store_count=4):
    """Generate heavy-tailed baskets. The aisle depends on the user's age, and the label on the aisle."""
    rng = np.random.default_rng(11)
    age = rng.uniform(20, 80, user_count)
    basket_sizes = np.minimum(
        1 + purchases_per_user / 2 * rng.pareto(1.5, user_count), 50 * purchases_per_user
    ).astype(int)
    user_indices = np.repeat(np.arange(user_count, dtype=np.int32), basket_sizes)
    aisles = (age[user_indices] / 10 + rng.normal(0, 1.5, len(user_indices))).astype(np.int32) % 8
    item_indices = 8 * ((item_count // 8 + 1) ** rng.random(len(user_indices)) - 1).astype(np.int32) + aisles
    counts = sparse.coo_array(
        (np.ones(len(user_indices)), (user_indices, item_indices)), shape=(user_count, item_count)
    ).tocsr()
    counts = counts[:, np.flatnonzero(counts.sum(axis=0))]
    covariates = pd.DataFrame(
        {"age": age, "store": [f"s{k % store_count}" for k in rng.permutation(user_count)]}
    )
    label_probabilities = np.where(np.unique(item_indices) % 8 < 3, 0.65, 0.1)
    return LabellingDataset.from_arrays(
        counts,
        covariates,
        pd.DataFrame({"label": rng.random(len(label_probabilities)) < label_probabilities}),
    )
