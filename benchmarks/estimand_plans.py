"""Plans and forecasts for an estimand.

Power: 300 studies are simulated from the prior that the forecast assumes, on the forecast's plan; the rate is
how often the 95% interval excludes zero. Real studies: the squared error is against the contrast of the
complete table, and is divided by that of a random balanced plan; ± is a standard error over the repeats. The
simulations fit 96 draws each. Waves: `Means("user")` under a probit model with three factors.
"""

from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import norm

import fewruns as fr
from fewruns.effects.posterior import Linearisation
from fewruns.effects.scaling import standardise_covariates
from fewruns.estimands import Contrasts, Means, Slopes
from fewruns.estimands.resolution import resolve_estimand

from .frame import Case, measure_call
from .prediction import load_real_study

SIMULATION_COUNT = 300
DRAW_COUNT = 96


def generate_study(user_count, task_count, formula):
    """Return a study with two groups of users, and tasks with two charts and a size."""
    users = pd.DataFrame({"user": range(user_count), "group": np.resize(["a", "b"], user_count)})
    tasks = pd.DataFrame({"task": range(task_count), "chart": np.resize(["bar", "pie"], task_count)})
    return fr.Study(users, tasks.assign(size=np.linspace(-1, 1, task_count)), formula=formula)


def simulate_responses(study, prior, functionals, effect_size, rng):
    """Return a complete table from `prior`, whose population has `effect_size` in the one functional."""
    a, b = standardise_covariates(study.user_covariates), standardise_covariates(study.task_covariates)
    user_count, task_count = study.shape

    def draw_normal(variance, *shape):
        return rng.normal(scale=np.sqrt(variance * prior.noise), size=shape)

    means = draw_normal(prior.task, task_count) + a @ draw_normal(prior.task_slopes, a.shape[1], task_count)
    means += a @ draw_normal(prior.products, a.shape[1], b.shape[1]) @ b.T
    direction = (functionals.combination @ functionals.weights).toarray().reshape(study.shape)
    means += direction * (effect_size - functionals.evaluate_rows(means)) / (direction**2).sum()
    user_effects = (
        draw_normal(prior.user, user_count, 1) + draw_normal(prior.user_slopes, user_count, b.shape[1]) @ b.T
    )
    return means + user_effects + draw_normal(1, *study.shape)


def estimate_rows(study, table, mask, estimand, seed, draw_count=None):
    """Return the table of estimates from the cells `mask` of `table`."""
    model = fr.MixedModel(regularise=False, draw_count=draw_count, seed=seed).fit(
        np.where(mask, table, np.nan), study
    )
    return model.compute_estimates(estimand).table


def benchmark_power(shape, formula, run_count, estimand, effect_size, prior):
    """Compare the forecast power and standard error with those of simulated studies."""
    study, rng = generate_study(*shape, formula), np.random.default_rng(0)
    forecast = fr.expected_error(study, run_count, prior, estimand=estimand, effect_size=effect_size).table
    design = fr.Design(fr.criteria.EstimandVariance(estimand, prior), method="exchange")
    mask, functionals = design.build_plan(study, run_count, seed=0).mask, resolve_estimand(estimand, study)
    rows = pd.concat(
        estimate_rows(
            study,
            simulate_responses(study, prior, functionals, effect_size, rng),
            mask,
            estimand,
            seed,
            DRAW_COUNT,
        )
        for seed in range(SIMULATION_COUNT)
    )
    is_significant = (rows["lower"] > 0) | (rows["upper"] < 0)
    return {
        "Forecast power": f"{forecast['power'].item():.1%}",
        "Simulated rate": f"{is_significant.mean():.1%} ± {is_significant.sem():.1%}",
        "Forecast SE": forecast["se"].item(),
        "Simulated RMSE": np.sqrt(((rows["estimate"] - effect_size) ** 2).mean()),
        "Mean reported SE": rows["se"].mean(),
    }


def benchmark_real_study(name, estimand, fraction, repeat_count):
    """Compare the squared error of `estimand` under its own plans, the default plan and a random one."""
    study, path = load_real_study(name)
    responses = pd.read_csv(path).pivot(index="user", columns="task", values="response")
    table = responses.reindex(index=study.users, columns=study.tasks).to_numpy()
    truth, run_count = resolve_estimand(estimand, study).evaluate_rows(table), round(fraction * table.size)
    designs = {
        "Random balanced": fr.Design(method="random"),
        "Default plan": fr.Design(),
        "Own plan": fr.Design(estimand, method="exchange"),
        "Own plan, balance=None": fr.Design(estimand, balance=None, method="exchange"),
    }

    def compute_error(design, seed):
        mask = design.build_plan(study, run_count, seed).mask
        return (
            (estimate_rows(study, table, mask, estimand, seed)["estimate"].to_numpy() - truth) ** 2
        ).mean()

    errors = pd.DataFrame(
        {
            label: [compute_error(design, seed) for seed in range(repeat_count)]
            for label, design in designs.items()
        }
    )
    ratios = errors / errors["Random balanced"].mean()
    columns = {label: f"{values.mean():.2f} ± {values.sem():.2f}" for label, values in ratios.items()}
    return {
        "Runs": run_count,
        "Repeats": repeat_count,
        "Random's MSE": errors["Random balanced"].mean(),
        **columns,
    }


def benchmark_wave(shape, run_count, done_count):
    """Time building and solving one wave, from a linearisation."""

    def build_solve(shape, run_count, done_count):
        rng, study = np.random.default_rng(0), fr.Study(*shape)
        users, tasks = rng.normal(size=(shape[0], 3)), rng.normal(scale=0.3, size=(shape[1], 3))
        eta = users[:, :1] + rng.normal(size=shape[1]) + users @ tasks.T
        slopes, variances = norm.pdf(eta), norm.cdf(eta) * norm.sf(eta)
        fit = Linearisation(
            fr.Prior(user=1, task=1),
            users,
            tasks,
            np.ones(3),
            np.full(3, 0.09),
            slopes**2 / variances,
            slopes,
            variances,
        )
        criterion = fr.criteria.EstimandVariance(Means("user"), model=fit)
        done = rng.random(shape) < done_count / study.cell_count
        return lambda: fr.Allocation(study, run_count, criterion, None, done=done, order="random").solve(
            "exchange"
        )

    plan = measure_call(build_solve(shape, run_count, done_count), warm_up=build_solve((20, 50), 100, 100))
    return {"Variance over a random wave's": plan.value / plan.history[0]}


POWER_SETTINGS = {
    "within users, 12 × 6, 48 runs": ((12, 6), "chart", 48, Contrasts("chart"), 1.0, fr.Prior()),
    "between users, 30 × 8, 120 runs": ((30, 8), "chart + group", 120, Contrasts("group"), 0.8, fr.Prior()),
    "slope, 24 × 12, 96 runs, another prior": (
        (24, 12),
        "size",
        96,
        Slopes("size"),
        1.6,
        fr.Prior(user=2, user_slopes=1, noise=4),
    ),
}
REAL_SETTINGS = {
    "lexdec, Contrasts(complex)": ("lexdec", Contrasts("complex"), 0.2, 30),
    "vlat, Contrasts(chart)": ("vlat", Contrasts("chart"), 0.1, 8),
}

CASES = [
    *(
        Case(name, partial(benchmark_power, *settings), table="Power", target="within 5 points", timeout=3600)
        for name, settings in POWER_SETTINGS.items()
    ),
    *(
        Case(
            name,
            partial(benchmark_real_study, *settings),
            table="Squared error on real studies",
            timeout=3600,
        )
        for name, settings in REAL_SETTINGS.items()
    ),
    Case(
        "80 × 500, 1,000 runs after 2,000",
        partial(benchmark_wave, (80, 500), 1000, 2000),
        table="One wave",
        target="0.25 s",
    ),
    Case(
        "200 × 10,000, 40,000 runs after 80,000",
        partial(benchmark_wave, (200, 10_000), 40_000, 80_000),
        table="One wave",
        target="15 s, 2 GB",
    ),
]
