"""Small generated usage, as dense arrays from which tests compute independent expected values."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import fewruns as fr


@dataclass(frozen=True)
class UsageCase:
    counts: np.ndarray
    design: np.ndarray
    labels: np.ndarray

    @property
    def shares(self):
        return self.counts / self.counts.sum(axis=1, keepdims=True)

    @property
    def influence(self):
        """Terms × items."""
        return np.linalg.pinv(self.design) @ self.shares

    @property
    def weights(self):
        g = self.design.T @ self.shares
        return np.einsum("ij,ij->j", g, np.linalg.solve(self.design.T @ self.design, g))

    def build_usage(self, **settings):
        return fr.Usage.from_matrix(self.counts, self.design, **settings)

    def build_tables(self):
        """Return a long table of counts and a table of users, with string ids."""
        users, items = np.nonzero(self.counts)
        counts = {"user": [f"u{k}" for k in users], "item": [f"i{k}" for k in items]}
        covariates = {"user": [f"u{k}" for k in range(len(self.counts))], "age": self.design[:, 1]}
        covariates["club"] = np.where(self.design[:, 2], "member", "guest")
        return pd.DataFrame(counts).assign(count=self.counts[users, items]), pd.DataFrame(covariates)


def generate_case(user_count=60, item_count=120, seed=0):
    """Generate skewed popularity and two item groups. Older users prefer the group with most labels of 1."""
    rng = np.random.default_rng(seed)
    design = np.c_[np.ones(user_count), rng.uniform(20, 70, user_count), np.arange(user_count) % 2]
    group = rng.random(item_count) < 0.4
    rates = np.exp(np.outer((design[:, 1] - 45) / 12, group - 0.5)) * (3 + np.arange(item_count)) ** -0.9
    counts = rng.poisson(rates * rng.lognormal(2.3, 0.7, (user_count, 1))).astype(float)
    counts[np.arange(user_count), rng.integers(item_count, size=user_count)] += 1
    counts[rng.integers(user_count, size=item_count), np.arange(item_count)] += 1
    return UsageCase(counts, design, 1.0 * (rng.random(item_count) < np.where(group, 0.8, 0.15)))


@pytest.fixture(scope="session")
def case_factory():
    return generate_case


@pytest.fixture(scope="session")
def case():
    return generate_case()


@pytest.fixture(scope="session")
def usage(case):
    return case.build_usage()
