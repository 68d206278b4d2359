"""Access to a study's user, task and pair covariates, for the models that use them."""

from typing import TYPE_CHECKING

import numpy as np

from fewruns.data.covariates import Covariates
from fewruns.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from fewruns.data.study import Study


def get_covariate_blocks(study: Study | None, shape: tuple[int, int]) -> tuple[Covariates, ...]:
    """Return the user, task and pair covariates. Without a study they have no columns."""
    if study is not None:
        return study.covariate_blocks
    return tuple(Covariates(np.empty((row_count, 0)), (), ()) for row_count in (*shape, shape[0] * shape[1]))


def list_column_names(blocks: Sequence[Covariates]) -> list[str]:
    """Return the column names of all blocks, in order."""
    return [name for block in blocks for name in block.names]


def match_study_columns(study: Study, fitted_names: Sequence[str]) -> Study:
    """Return `study` with the covariate columns `fitted_names`, in order, or raise `InputError`."""
    # A saved model can use a column that a study leaves out by default.
    study = study.restore_covariates(fitted_names)
    names = list_column_names(study.covariate_blocks)
    hint = "Add users and tasks to the fitted study with study.extend(users=..., tasks=...)."
    if mismatched_names := sorted(set(fitted_names) ^ set(names)):
        raise InputError(f'study and the fitted study differ in the covariate "{mismatched_names[0]}".', hint)
    if names != list(fitted_names):
        raise InputError("study has the fitted covariate columns in a different order.", hint)
    return study
