"""Contrasts and slopes against lmer.

Each row compares an estimand on a complete study with the same combination of the fixed effects of R's
`lmer`, which is found through `FEWRUNS_LME4_RSCRIPT`. Both models have the stated formula. `lmer` has random
offsets and slopes for users. For `generalise_to="both"` it has them for tasks too; for the default, "users",
it has a fixed effect for each task. A difference is in `lmer`'s standard errors, and a ratio is of our
standard error to its. The target is a difference under 0.5 and ratios from 0.75 to 1.25.
"""

import io
import subprocess
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd

import fewruns as fr
from fewruns.estimands import Contrasts, Slopes

from .frame import Case, find_executable, find_shared_data

# Prints each level's value and their covariance: the means or slopes of the fixed part, by `by`.
LMER_SCRIPT = """
suppressMessages(library(lme4))
cells <- read.csv("cells.csv", stringsAsFactors = TRUE)
fit <- suppressMessages(lmer(response ~ {formula}, cells, control = lmerControl(calc.derivs = FALSE)))
map <- tail(coef(lm(getME(fit, "X") ~ 0 + {regressors}, cells)), nlevels(cells${by}))
write.csv(cbind(map %*% fixef(fit), as.matrix(map %*% vcov(fit) %*% t(map))), row.names = FALSE)
"""

# The study, the formula, the grouping column, the covariate of a slope, and lmer's terms for users and tasks.
COMPARISONS = [
    ("lexdec", "frequency * native_language", "native_language", None, "(1 + frequency | user)"),
    ("lexdec", "frequency * native_language", "native_language", "frequency", "(1 + frequency | user)"),
    ("lexdec", "frequency + length * sex", "sex", "length", "(1 + frequency + length | user)"),
    ("lexdec", "word_class", "word_class", None, "(1 + word_class | user)"),
    ("vlat", "chart", "chart", None, "(1 + chart | user)"),
    ("vlat", "question", "question", None, "(1 + question | user)"),
    ("vlat", "platform", "platform", None, "(1 | user)"),
]


def fit_lmer(study, responses, by, covariate, user_terms, generalise_to):
    """Return lmer's value for each level of `by`, in sorted order, and their covariance."""
    cells = responses.join(study.user_table, "user").join(study.task_table, "task")
    numeric = cells.select_dtypes("number").columns.drop("response")
    cells.assign(**(cells[numeric] - cells[numeric].mean())).to_csv("cells.csv", index=False)
    is_user_column = by in study.user_table
    if generalise_to == "both":
        formula = f"{study.formula} + {user_terms} + ({f'1 + {by}' if is_user_column else '1'} | task)"
    else:
        formula = f"{f'task * {by}' if is_user_column else 'task'} + {user_terms}"
    regressors = by
    if covariate:
        others = [term for term in dict.fromkeys(study.task_covariates.terms) if term != covariate]
        regressors = " + ".join([by, *others, f"{by}:{covariate}"])
    script = LMER_SCRIPT.format(formula=formula, regressors=regressors, by=by)
    output = subprocess.check_output([find_executable("FEWRUNS_LME4_RSCRIPT"), "-"], input=script, text=True)
    table = pd.read_csv(io.StringIO(output)).to_numpy()
    return table[:, 0], table[:, 1:]


def compare_with_lmer(name, formula, by, covariate, user_terms):
    directory = find_shared_data(f"studies/{name}")
    study = fr.Study(directory / "users.csv", directory / "tasks.csv", formula=formula)
    responses = pd.read_csv(directory / "responses.csv")
    model = fr.MixedModel().fit(responses, study)
    rows = []
    for generalise_to in ("users", "both"):
        values, covariance = fit_lmer(study, responses, by, covariate, user_terms, generalise_to)
        identity = np.eye(len(values))
        differences = np.array([first - second for first, second in combinations(identity, 2)])
        estimands = [(Contrasts(by, generalise_to=generalise_to), differences)]
        if covariate:
            slopes = Slopes(covariate, by, generalise_to=generalise_to)
            estimands = [(slopes, identity), (Contrasts(slopes), differences)]
        for estimand, combination in estimands:
            table = model.compute_estimates(estimand).table
            se = np.sqrt(np.diag(combination @ covariance @ combination.T))
            ratios = table["se"] / se
            rows.append(
                {
                    "Estimand": str(estimand).replace(f", generalise_to='{generalise_to}'", ""),
                    "Generalises to": generalise_to,
                    "Rows": len(table),
                    "Largest difference": f"{(abs(table['estimate'] - combination @ values) / se).max():.2f}",
                    "Smallest ratio": f"{ratios.min():.2f}",
                    "Largest ratio": f"{ratios.max():.2f}",
                }
            )
    return rows


CASES = [
    Case(
        f"{name}, `{formula}`{', slopes' if covariate else ''}",
        partial(compare_with_lmer, name, formula, by, covariate, user_terms),
        timeout=900,
    )
    for name, formula, by, covariate, user_terms in COMPARISONS
]
