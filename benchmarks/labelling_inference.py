"""Joint tests, users' shares and coders' errors in `estimate`.

Joint tests use 200 labels. Their term is a random factor with five levels, which is drawn again for every 25
samples, and "Rejected" is the fraction of p-values below 0.05. The errors of shares are mean squared errors
over that of giving every user the true mean, and "Coverage" is over users and draws. The prior of the shares'
intervals was chosen on generated logs and MovieLens, and not on grocery. Coders each flip a label with
probability 0.05, and "Coverage" is that of `estimate` ± 1.96 `label_se` for the true coefficients.
"""

import warnings
from functools import partial

import numpy as np
import pandas as pd

import fewruns as fr
from fewruns.errors import ConvergenceWarning

from .frame import Case, find_shared_data
from .frame.cases import REPOSITORY_ROOT
from .labelling_inputs import load_grocery_dataset, load_movielens_dataset

DRAWS_PER_FACTOR = 25
ROW_LABELS = {"clean": "tweets", "hate": "tweets", "correct": "tweets", "polite": "politeness"}


def measure_rejection_rate(build_population, unit_count, labels, draw_count, family="linear"):
    rng, p_values = np.random.default_rng(0), []
    warnings.simplefilter("ignore", ConvergenceWarning)
    for _ in range(draw_count // DRAWS_PER_FACTOR):
        population = build_population(rng.choice(list("abcde"), unit_count))
        plan = fr.LabelBudget(population, 200).solve()
        for seed in rng.integers(2**31, size=DRAWS_PER_FACTOR):
            sample = plan.draw(seed)
            result = fr.estimate(population, sample, labels[sample.items], family=family)
            p_values.append(result.test_term("noise")["p_value"])
    return {"Draws": len(p_values), "Rejected": f"{np.mean(np.array(p_values) < 0.05):.1%}"}


def benchmark_row_tests(label, family, draw_count):
    table = pd.read_csv(find_shared_data(f"rows/{ROW_LABELS[label]}") / "rows.csv", index_col="item")
    covariate = "length" if "length" in table else "hedge"

    def build_population(noise):
        columns = table[[covariate, f"p_{label}"]].assign(noise=noise)
        return fr.ItemTable(columns, f"{covariate} + noise", guesses=f"p_{label}")

    return measure_rejection_rate(build_population, len(table), table[label], draw_count, family)


def benchmark_usage_tests(draw_count):
    dataset = load_movielens_dataset()
    counts = dataset.to_long_table()

    def build_population(noise):
        return fr.Usage(counts, dataset.users.assign(noise=noise))

    return measure_rejection_rate(build_population, len(dataset.users), dataset.labels["Comedy"], draw_count)


def benchmark_shares(load_dataset, label, budget, has_features=False, draw_count=20):
    dataset = load_dataset()
    usage = fr.Usage(dataset.to_long_table(), items=dataset.features if has_features else None)
    labels = dataset.labels[label]
    truth = pd.Series(dataset.counts @ labels.to_numpy() / dataset.counts.sum(axis=1), dataset.users.index)
    plan = fr.LabelBudget(usage, budget).solve()
    samples = map(plan.draw, range(draw_count))
    shares = pd.concat([fr.estimate(usage, sample, labels[sample.items]).shares for sample in samples])
    expected = truth[shares.index].to_numpy()
    ratios = shares[["estimate", "unbiased_estimate"]].sub(expected, axis=0).pow(2).mean() / expected.var()
    is_covered = (shares["lower"] - 1e-9 <= expected) & (expected <= shares["upper"] + 1e-9)
    return {
        "Shrunk": round(ratios["estimate"], 2),
        "Unbiased": round(ratios["unbiased_estimate"], 2),
        "Coverage": f"{is_covered.mean():.1%}",
    }


def benchmark_coders(coder_count, is_averaged=False, draw_count=200):
    directory = REPOSITORY_ROOT / "models" / "label-budget"
    usage = fr.Usage(directory / "counts.csv", directory / "users.csv", formula="age + region")
    truth = pd.read_csv(directory / "labels.csv", index_col="item")["label"]
    expected = truth[usage.items].to_numpy() @ usage.regression.item_influence
    plan, rng, errors, standard_errors = fr.LabelBudget(usage, 80).solve(), np.random.default_rng(0), [], []
    for sample in map(plan.draw, range(draw_count)):
        labels = pd.concat([truth[sample.items]] * coder_count)
        labels = labels.ne(rng.random(len(labels)) < 0.05).astype(float)
        table = fr.estimate(
            usage, sample, labels.groupby("item").mean() if is_averaged else labels
        ).coefficients
        errors.append(table["estimate"] - expected)
        standard_errors.append(table["label_se"])
    ratios = np.mean(standard_errors, axis=0) / np.sqrt(np.mean(np.square(errors), axis=0))
    return {
        "Coverage": f"{np.mean(np.abs(errors) <= 1.96 * np.array(standard_errors)):.1%}",
        "label_se over real error": round(ratios.mean(), 2),
    }


CASES = [
    Case(f"{label}, {family}", partial(benchmark_row_tests, label, family, draw_count), table="Joint tests")
    for family, draw_count in (("linear", 1_500), ("logistic", 500))
    for label in ROW_LABELS
]
CASES += [
    Case("MovieLens usage, comedy", partial(benchmark_usage_tests, 500), table="Joint tests"),
    *(
        Case(name, partial(benchmark_shares, *arguments), table="Users' shares")
        for name, arguments in {
            "grocery, 200 labels": (load_grocery_dataset, "Private", 200),
            "grocery, 200 labels, categories": (load_grocery_dataset, "Private", 200, True),
            "grocery, 1,000 labels": (load_grocery_dataset, "Private", 1_000, False, 10),
            "MovieLens, comedy, 200 labels": (load_movielens_dataset, "Comedy", 200),
        }.items()
    ),
    *(
        Case(name, partial(benchmark_coders, *arguments), table="Coders, on label-budget with 80 items")
        for name, arguments in {
            "two, passed as their mean": (2, True),
            "two": (2,),
            "three": (3,),
        }.items()
    ),
]
