"""The predict workflow: estimate an estimand, predict unmeasured responses, or rank each user's tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fewruns.data.cells import read_waves
from fewruns.errors import InputError
from fewruns.estimands import Estimand
from fewruns.estimands.declarations import DEFAULT_LEVEL
from fewruns.estimands.functionals import format_level_tuples
from fewruns.estimands.resolution import resolve_estimand
from fewruns.recommenders.base import Recommender
from fewruns.recommenders.models.mixed import MixedModel
from fewruns.recommenders.models.prime import PRIME
from fewruns.validation import validate_choice, validate_count
from fewruns.workflows.base import WorkflowConfig, WorkflowResult, run_workflow
from fewruns.workflows.study import StudyConfig, load_study, load_task_ids

PREDICTORS: dict[str, Callable[..., Recommender[Any]]] = {"mixed": MixedModel, "prime": PRIME}
_MIXED_MODEL_SETTINGS = ("family", "limits", "draw_count")


@dataclass(frozen=True, kw_only=True)
class BestTasksConfig:
    """The arguments of `Recommender.recommend` that rank each user's tasks."""

    n: int = 5
    lowest: bool = False
    by: str | None = None
    include_seen: bool = False

    def __post_init__(self) -> None:
        validate_count(self.n, "best")


@dataclass(frozen=True, kw_only=True)
class PredictConfig(WorkflowConfig):
    """`responses` has one table per wave. `cells` lists the pairs to predict or, with `best`, to rank.

    With `estimand`, the result is its estimates, whose intervals have the probability `level`.
    `family`, `limits` and `draw_count` are settings of `MixedModel`; an infinite limit means none.
    """

    artefacts = ("model",)

    responses: Sequence[Path]
    study: StudyConfig = field(default_factory=StudyConfig)
    model: str = "mixed"
    cells: Path | None = None
    best: BestTasksConfig | None = None
    estimand: Estimand | None = None
    level: float | None = None
    family: str | None = None
    limits: Sequence[float] | None = None
    draw_count: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.estimand is None and self.level is not None:
            raise InputError(f"level={self.level} applies only to an estimand.", "Add one, or remove level.")
        if self.estimand is not None and (self.cells is not None or self.best is not None):
            raise InputError(
                f"estimand={self.estimand} cannot be combined with cells or best.",
                "Select its cells with where, or run them as separate jobs.",
            )
        for name in ("estimand", *_MIXED_MODEL_SETTINGS):
            if getattr(self, name) is not None and self.model.casefold() != "mixed":
                raise InputError(f'{name} does not apply to model="{self.model}".', 'Use model="mixed".')


@run_workflow.register
def run_predict(config: PredictConfig) -> WorkflowResult:
    """Fit the model. The table holds the predictions, the ranked lists or the estimates."""
    settings = {name: value for name in _MIXED_MODEL_SETTINGS if (value := getattr(config, name)) is not None}
    model = create_predictor(config.model, config.seed, **settings)
    responses = read_waves(config.responses, config.study.columns, load_task_ids(config.study))
    study = load_study(config.study, responses)
    if isinstance(model, MixedModel) and config.estimand is not None:
        # An invalid estimand fails before the fit.
        resolve_estimand(config.estimand, study)
        model.fit(responses, study, config.study.columns)
        level = DEFAULT_LEVEL if config.level is None else config.level
        estimates = model.compute_estimates(config.estimand, level=level)
        estimates = replace(estimates, table=format_level_tuples(estimates.table))
        return WorkflowResult(estimates, estimates.table, model=model)
    model.fit(responses, study, config.study.columns)
    if config.best is None:
        title, table = "Predictions", model.predict(config.cells)
    else:
        title, table = "Lists", model.recommend(candidates=config.cells, **vars(config.best))
    report = model.report()
    report = replace(
        report,
        title=f"{title} from {report.title}",
        tables={**report.tables, title: table},
        personal_tables=[title],
    )
    return WorkflowResult(report, table, model=model)


def create_predictor(name: str, seed: int, **settings: object) -> Recommender[Any]:
    """Return an unfitted model from `PREDICTORS`; `name` is case-insensitive."""
    return PREDICTORS[validate_choice(name.casefold(), "model", PREDICTORS)](seed=seed, **settings)
