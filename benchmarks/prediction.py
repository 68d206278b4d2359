"""Prediction: accuracy

"Defaults" is the prediction criterion with `MixedModel`. "Paper" is the allocation paper's design, V-Opt-SF,
with `PRIME` and its cross-validated penalties. On real studies, errors are the RMSE on the cells not run
over the responses' SD, ± its standard error. The gain at 20% is shared between design and model by
changing each with the other held at both of its settings. `MixedModel`'s priors were settled on generated
data and on 16 other public data sets; these six were consulted in choosing its model of the noise.
"""

from functools import partial

import numpy as np
import pandas as pd

import fewruns as fr
from fewruns.experiments.scenarios import draw_covariates
from fewruns.experiments.simulation import compute_holdout_rmse

from .frame import Case, find_shared_data

STUDIES = ["carrots", "cocktail", "lexdec", "tvbo", "verbagg", "vlat"]
PAPER_DESIGN = "V-Opt-SF"
REPEAT_COUNT = 10


def load_real_study(name):
    """Return a real study and the path of its responses."""
    directory = find_shared_data(f"studies/{name}")
    return fr.Study(directory / "users.csv", directory / "tasks.csv"), directory / "responses.csv"


def format_mean_with_se(values):
    return f"{np.mean(values):.3f} ± {pd.Series(values).sem():.3f}"


def backtest_study(name, max_user_count, repeat_count):
    """Return the relative errors and coverage, with one row per repeat and one column per metric."""
    study, responses = load_real_study(name)
    user_count = min(max_user_count or study.shape[0], study.shape[0])
    runs_20, runs_50, runs_60 = (
        round(fraction * user_count * study.shape[1]) for fraction in (0.2, 0.5, 0.6)
    )
    run_backtest = partial(fr.backtest, study, responses, users=user_count, repeats=repeat_count, workers=2)
    scores = pd.concat(
        [
            run_backtest(runs_20, designs=["prediction", PAPER_DESIGN]).scores,
            run_backtest([runs_50, runs_60], designs=[PAPER_DESIGN], models=[fr.PRIME()]).scores,
        ]
    ).pivot(index="repeat", columns=["design", "model", "runs"])
    errors = scores["relative"]
    columns = {
        "Defaults, 20%": errors["prediction", "MixedModel", runs_20],
        "Paper, 50%": errors[PAPER_DESIGN, "PRIME", runs_50],
        "Paper, 60%": errors[PAPER_DESIGN, "PRIME", runs_60],
        "Paper, 20%": errors[PAPER_DESIGN, "PRIME", runs_20],
        "Our design only, 20%": errors["prediction", "PRIME", runs_20],
        "Our model only, 20%": errors[PAPER_DESIGN, "MixedModel", runs_20],
        "Coverage of 95%": scores["coverage"]["prediction", "MixedModel", runs_20],
    }
    return pd.DataFrame(columns)


def benchmark_real_studies(max_user_count, repeat_count):
    tables = {name: backtest_study(name, max_user_count, repeat_count) for name in STUDIES}
    tables["mean"] = sum(tables.values()) / len(STUDIES)
    rows = [{"Study": name, **table.apply(format_mean_with_se).to_dict()} for name, table in tables.items()]
    default_error, _, _, paper_error, design_only_error, model_only_error, _ = tables["mean"].mean()
    total_gain = paper_error - default_error
    fraction = (paper_error - design_only_error + model_only_error - default_error) / 2 / total_gain
    rows[-1]["Note"] = f"of the gain at 20%, the design has {fraction:.0%} and the model {1 - fraction:.0%}"
    return rows


def benchmark_single_structure(kind, user_count, task_count, fraction, noise_sd):
    """Compare the models on low-rank or linear responses; the covariates affect only the linear kinds."""
    errors = []
    for seed in range(REPEAT_COUNT):
        rng = np.random.default_rng(seed)
        covariates = draw_covariates(rng, user_count, task_count)
        if kind.startswith("rank"):
            rank = int(kind.split()[1])
            means = rng.normal(size=(user_count, rank)) @ rng.normal(size=(rank, task_count))
        else:
            means = covariates @ (
                rng.normal(size=12) * (np.arange(12) < (4 if kind == "sparse linear" else 12))
            )
        responses = means / means.std() + rng.normal(0, noise_sd, means.shape)
        study = fr.Study.from_array(covariates)
        mask = fr.Allocation(study, round(fraction * study.cell_count)).solve("random", seed=seed).mask
        errors.append(
            [compute_holdout_rmse(model, study, responses, mask) for model in (fr.MixedModel(), fr.PRIME())]
        )
    mixed_errors, prime_errors = np.transpose(errors)
    return {
        "MixedModel": format_mean_with_se(mixed_errors),
        "PRIME": format_mean_with_se(prime_errors),
        "Ratio": format_mean_with_se(mixed_errors / prime_errors),
    }


def build_single_structure_case(kind, user_count, task_count, fraction, noise_sd):
    name = f"{kind}, {user_count} × {task_count}, {fraction:.0%} seen, noise {noise_sd}"
    function = partial(benchmark_single_structure, kind, user_count, task_count, fraction, noise_sd)
    return Case(name, function, table="RMSE where the signal, of SD 1, has one kind", target="ratio ≤ 1")


CASES = [
    Case(
        "10 repeats",
        partial(benchmark_real_studies, 30, REPEAT_COUNT),
        table="Six real studies, cut to 30 users",
        target="defaults, 20% ≤ paper, 50%; coverage 0.92 to 0.98",
        timeout=1800,
    ),
    build_single_structure_case("rank 2", 10, 10, 0.6, 0.1),
    build_single_structure_case("rank 2", 30, 30, 0.3, 0.1),
    build_single_structure_case("rank 3", 30, 30, 0.5, 0.5),
    build_single_structure_case("rank 6", 100, 40, 0.4, 0.01),
    build_single_structure_case("linear", 10, 10, 0.4, 0.1),
    build_single_structure_case("linear", 30, 30, 0.3, 0.5),
    build_single_structure_case("sparse linear", 10, 10, 0.4, 0.1),
    build_single_structure_case("sparse linear", 30, 30, 0.3, 0.01),
]
