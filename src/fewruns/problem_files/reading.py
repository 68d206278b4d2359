"""Reading a TOML file and validating it against the schema of its job."""

import os
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from fewruns import workflows
from fewruns.data.tables import build_missing_file_error
from fewruns.errors import InputError
from fewruns.problem_files.allocate import AllocateFile
from fewruns.problem_files.campaign import CampaignFile
from fewruns.problem_files.diagnostics import convert_validation_error
from fewruns.problem_files.experiments import BacktestFile, SimulateFile
from fewruns.problem_files.labelling import EstimateFile, LabelBudgetFile, LabelFile, RowPrecisionFile
from fewruns.problem_files.predict import PredictFile
from fewruns.problem_files.recommend import RecommendFile
from fewruns.problem_files.schema import ProblemFile
from fewruns.validation import find_closest_match

if TYPE_CHECKING:
    from fewruns.allocation.problem import Allocation
    from fewruns.campaigns.campaign import Campaign
    from fewruns.labelling import LabelBudget, RowPrecision

SCHEMA_BY_JOB: dict[str, type[ProblemFile]] = {
    "allocate": AllocateFile,
    "predict": PredictFile,
    "campaign": CampaignFile,
    "label_budget": LabelBudgetFile,
    "row_precision": RowPrecisionFile,
    "estimate": EstimateFile,
    "recommend": RecommendFile,
    "backtest": BacktestFile,
    "simulate": SimulateFile,
}

type LoadedProblem = Allocation | Campaign | LabelBudget | RowPrecision | ProblemFile


def load(path: str | os.PathLike[str]) -> LoadedProblem:
    """Build the problem that a problem file defines.

    The problem is solved with the arguments of its own ``solve`` call. To use the file's ``[solve]``
    table, call ``read(path).run()``.

    Parameters
    ----------
    path : str or path-like
        A TOML file, or a directory that contains problem.toml.

    Returns
    -------
    Allocation, Campaign, LabelBudget, RowPrecision or ProblemFile
        The unsolved problem. A job with no optimisation problem gives the `ProblemFile`, whose
        ``solve()`` returns the job's table.

    Examples
    --------
    >>> import fewruns as fr
    >>> fr.load("models/chart-study").runs
    240
    """
    match read(path):
        case AllocateFile() as problem_file:
            return workflows.build_allocation(problem_file.build_config())
        case CampaignFile() as problem_file:
            return workflows.build_campaign(problem_file.build_config())
        case LabelFile() as problem_file:
            return workflows.build_labelling_problem(problem_file.build_config())
        case problem_file:
            return problem_file


def read(path: str | os.PathLike[str]) -> ProblemFile:
    """Read and validate a problem file. Its data files are read only when it is run.

    Parameters
    ----------
    path : str or path-like
        A TOML file, or a directory that contains problem.toml.

    Returns
    -------
    ProblemFile
        The job, whose ``run()`` returns a result with `report` and `table`.

    Examples
    --------
    >>> from fewruns.problem_files import read
    >>> len(read("models/label-budget/problem.toml").run().table)
    80
    """
    toml_path = Path(path).expanduser()
    if toml_path.is_dir():
        toml_path /= "problem.toml"
    document = _parse_toml(toml_path)
    try:
        return _select_schema(document, toml_path.name).model_validate(document, context=toml_path)
    except ValidationError as error:
        raise convert_validation_error(error, document, toml_path.name) from None


def _parse_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise build_missing_file_error(path)
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path.name} is not UTF-8, which TOML requires.", "Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1].strip()
        excerpt = f": {line[:80]!r}" if line else ""
        hint = "Write paths with / between directories." if "\\" in line else ""
        raise InputError(f"{path.name} is not valid TOML: {error}{excerpt}.", hint) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not valid TOML: {error}.") from None


def _select_schema(document: dict[str, Any], file_name: str) -> type[ProblemFile]:
    jobs = [job for job in SCHEMA_BY_JOB if job in document]
    if len(jobs) > 1:
        raise InputError(f"{file_name} has both [{jobs[0]}] and [{jobs[1]}].", "Use one file for each job.")
    # For a misspelt job, the closest job's schema reports the unknown key. [best] is no typo of [backtest].
    valid_tables = {table for schema in SCHEMA_BY_JOB.values() for table in schema.model_fields}
    matches = (find_closest_match(table, SCHEMA_BY_JOB) for table in document if table not in valid_tables)
    job = jobs[0] if jobs else next(filter(None, matches), None)
    if job is None:
        raise InputError(f"{file_name} defines no job.", f"Add one of [{'], ['.join(SCHEMA_BY_JOB)}].")
    return SCHEMA_BY_JOB[job]
