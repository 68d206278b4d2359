"""Labelling a flat table, beside ppi-python and glide-py.

Each figure is over 1,500 draws of 200 labels, against the value from all labels. The Monte Carlo error is 4%
in a squared error, 0.03 in a bias and 0.6 in a coverage. `clean`, `hate` and `correct` are labels of 10,000
tweets (Davidson et al., 2017), with a TF-IDF classifier's scores as guesses and the covariates length,
retweet and link. `polite` has 5,480 requests (Gligorić et al.), with GPT-4o's confidence as the guess and
hedging as the covariate. The method's constants were chosen on the tables of `flat_table_inputs.py`.

PPI++ has a simple random sample. glide has its active sampler, with √(g(1 − g)) mixed half and half with a
constant. Both must be importable. "Covered" refers to `lower` and `upper`, which also allow for the sampling
of the table's rows; "By label_se" refers to the estimate ± 1.96 `label_se`.
"""

import warnings
from functools import partial

import numpy as np
import pandas as pd

import fewruns as fr

from .flat_table_inputs import FORMULA, generate_table
from .frame import Case, SkipError, find_shared_data, measure_call

DRAW_COUNT, BUDGET, SHUFFLE_COUNT = 1_500, 200, 30
TWEETS, REQUESTS = ("tweets", "length + retweet + link"), ("politeness", "hedge")
SOURCES = {"clean": TWEETS, "hate": TWEETS, "correct": TWEETS, "polite": REQUESTS}


def load_table(label):
    table = pd.read_csv(find_shared_data(f"rows/{SOURCES[label][0]}/rows.csv"), index_col="item")
    return table.drop(columns=SOURCES, errors="ignore"), table[label]


def simulate_estimates(items, labels, seeds, family="linear"):
    """Return draws × terms × (estimate, label_se, lower, upper), with the fully labelled value subtracted."""
    census = fr.LabelBudget(items, len(labels)).solve().draw()
    truth = fr.estimate(items, census, labels, family=family).coefficients["estimate"].to_numpy()
    plan = fr.LabelBudget(items, BUDGET).solve()
    with warnings.catch_warnings(action="ignore", category=fr.ConvergenceWarning):
        tables = [fr.estimate(items, plan.draw(seed), labels, family=family).coefficients for seed in seeds]
    columns = tables[0].columns.get_indexer(["estimate", "label_se", "lower", "upper"])
    return np.array([table.to_numpy()[:, columns] for table in tables]) - np.outer(truth, [1, 0, 1, 1])


def format_validity(results):
    """Format the bias, the calibration of `label_se` and the coverage, as ranges over terms."""
    errors, label_se, lower, upper = np.moveaxis(results, 2, 0)
    rmse = np.sqrt((errors**2).mean(axis=0))

    def format_range(values, digits):
        return " to ".join(dict.fromkeys(f"{value:.{digits}f}" for value in (values.min(), values.max())))

    return {
        "Largest bias / RMSE": f"{np.abs(errors.mean(axis=0) / rmse).max():.2f}",
        "label_se / RMSE": format_range(label_se.mean(axis=0) / rmse, 2),
        "Covered, %": format_range(100 * ((lower <= 0) & (upper >= 0)).mean(axis=0), 1),
        "By label_se, %": format_range(100 * (np.abs(errors) <= 1.96 * label_se).mean(axis=0), 1),
    }


def simulate_peer_errors(guesses, labels):
    """Return the mean squared errors of PPI++ and of glide."""
    try:
        from glide.estimators import ASIMeanEstimator
        from glide.samplers import ActiveSampler
        from ppi_py import ppi_mean_pointestimate
    except ImportError as error:
        raise SkipError(f"requires ppi-python and glide-py ({error.name})") from None

    uncertainties = np.sqrt(guesses * (1 - guesses))
    estimates = []
    for seed in range(DRAW_COUNT):
        labelled, unlabelled = np.split(np.random.default_rng(seed).permutation(len(labels)), [BUDGET])
        ppi = ppi_mean_pointestimate(labels[labelled], guesses[labelled], guesses[unlabelled])
        pi, is_drawn = ActiveSampler().sample(uncertainties + uncertainties.mean(), BUDGET, seed)
        glide = ASIMeanEstimator().estimate(np.where(is_drawn == 1, labels, np.nan), guesses, pi)
        estimates.append([ppi.item(), glide.mean])
    return ((np.array(estimates) - labels.mean()) ** 2).mean(axis=0)


def format_ratios(rows):
    """Append the mean of each ratio, and format the ratios."""
    names = [name for name in rows[0] if name.startswith("Squared error")]
    rows = [*rows, {"Label": "mean"} | {name: np.mean([row[name] for row in rows]) for name in names}]
    return [row | {name: f"{row[name]:.3f}" for name in names} for row in rows]


def benchmark_means():
    rows = []
    for label in SOURCES:
        table, labels = load_table(label)
        ppi_error, glide_error = simulate_peer_errors(table[f"p_{label}"].to_numpy(), labels.to_numpy(float))
        results = simulate_estimates(fr.ItemTable(table, guesses=f"p_{label}"), labels, range(DRAW_COUNT))
        squared_error = (results[:, 0, 0] ** 2).mean()
        ratios = {
            "Squared error / PPI++": squared_error / ppi_error,
            "Squared error / glide": squared_error / glide_error,
        }
        rows.append({"Label": label, "RMSE": f"{squared_error**0.5:.4f}"} | ratios | format_validity(results))
    return format_ratios(rows)


def benchmark_shuffled_guesses():
    rows, rng = [], np.random.default_rng(0)
    for label in SOURCES:
        table, labels = load_table(label)
        results = np.concatenate(
            [
                simulate_estimates(
                    fr.ItemTable(table, guesses=rng.permutation(table[f"p_{label}"])), labels, seeds
                )
                for seeds in np.arange(DRAW_COUNT).reshape(SHUFFLE_COUNT, -1)
            ]
        )
        ratio = (results[:, 0, 0] ** 2).mean() / (labels.var() * (1 / BUDGET - 1 / len(labels)))
        rows.append({"Label": label, "Squared error / plain mean": ratio} | format_validity(results))
    return format_ratios(rows)


def benchmark_regression(label, family):
    table, labels = load_table(label)
    items = fr.ItemTable(table, SOURCES[label][1], guesses=f"p_{label}")
    return format_validity(simulate_estimates(items, labels, range(DRAW_COUNT), family))


def generate_large_table(item_count):
    rng = np.random.default_rng(0)
    columns = {"item": np.arange(item_count), "guess": rng.beta(0.3, 0.9, item_count)}
    columns |= {"length": rng.normal(size=item_count), "group": rng.integers(2, size=item_count)}
    return pd.DataFrame(columns, copy=False), pd.Series(rng.random(item_count) < columns["guess"])


def benchmark_pipeline(formula, family="linear"):
    def run_pipeline(table, labels):
        items = fr.ItemTable(table, formula, guesses="guess")
        sample = fr.LabelBudget(items, BUDGET).solve().draw()
        return fr.estimate(items, sample, labels[sample.items], family=family).labelled_count

    warm_up = partial(run_pipeline, *generate_large_table(5_000))
    return {"Labels": measure_call(partial(run_pipeline, *generate_large_table(1_000_000)), warm_up)}


def benchmark_draws_and_estimates():
    table = generate_table(0.15, 2.5, 1.0, item_count=10_000)
    items, labels = fr.ItemTable(table, guesses="guess"), table["label"]
    plan = fr.LabelBudget(items, BUDGET).solve()

    def draw_and_estimate():
        samples = map(plan.draw, range(100))
        return [fr.estimate(items, sample, labels.loc[sample.items]) for sample in samples][-1]

    return {"Labels": measure_call(draw_and_estimate).labelled_count}


CASES = [
    Case("a mean", benchmark_means, table="Means", target="0.7 of PPI++'s; below glide's", timeout=900),
    Case("a mean", benchmark_shuffled_guesses, table="Shuffled guesses", target="1.2", timeout=900),
    *(
        Case(f"{label}, {family}", partial(benchmark_regression, label, family), table="Regressions")
        for family in ("linear", "logistic")
        for label in SOURCES
    ),
    Case("1,000,000 rows, a mean", partial(benchmark_pipeline, None), table="Speed", target="2 s, 500 MB"),
    Case("1,000,000 rows, three terms", partial(benchmark_pipeline, FORMULA), table="Speed"),
    Case("1,000,000 rows, logistic", partial(benchmark_pipeline, FORMULA, "logistic"), table="Speed"),
    Case(
        "10,000 rows, 100 draws and estimates", benchmark_draws_and_estimates, table="Speed", target="0.3 s"
    ),
]
