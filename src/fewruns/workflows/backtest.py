"""The backtest workflow: replay designs and models on known responses, or compute the expected error."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fewruns.errors import InputError
from fewruns.estimands import Estimand
from fewruns.experiments.backtesting import backtest
from fewruns.experiments.designs import resolve_designs
from fewruns.experiments.estimand_replay import DEFAULT_ESTIMAND_DESIGNS, CampaignDesign, list_named_designs
from fewruns.experiments.forecasting import expected_error
from fewruns.experiments.parallel import Workers
from fewruns.recommenders.models.mixed import MixedModel
from fewruns.validation import validate_positive
from fewruns.workflows.base import WorkflowConfig, WorkflowResult, run_workflow
from fewruns.workflows.predict import PREDICTORS, create_predictor
from fewruns.workflows.study import StudyConfig, load_study


@dataclass(frozen=True, kw_only=True)
class BacktestConfig(WorkflowConfig):
    """The arguments of `backtest` or, without `responses`, of `expected_error`.

    An empty sequence selects the default. `error` is the target RMSE, and `prior` is a saved model.
    `wave_count` applies to the design "campaign".
    """

    responses: Path | None = None
    study: StudyConfig = field(default_factory=StudyConfig)
    runs: Sequence[int] = ()
    estimand: Estimand | None = None
    wave_count: int | None = None
    designs: Sequence[str] = ()
    models: Sequence[str] = ()
    repeats: int = 10
    error: float | None = None
    prior: Path | None = None
    effect_size: float | None = None
    power: float | None = None
    user_counts: Sequence[int] = ()
    seed: int = 0
    workers: Workers = 1

    def __post_init__(self) -> None:
        if self.error is not None:
            validate_positive(self.error, "error")
        if self.responses is None and (self.designs or self.models):
            raise InputError("designs and models require responses to replay.", "Add a table of responses.")
        for name in ("effect_size", "power", "user_counts"):
            if getattr(self, name) not in (None, ()) and (self.responses or self.estimand is None):
                raise InputError(
                    f"{name}={getattr(self, name)} applies only to the expected error of an estimand.",
                    "Set estimand, and remove responses.",
                )
        replays_campaign = self.responses and self.estimand and "campaign" in (self.designs or ["campaign"])
        if self.wave_count is not None and not replays_campaign:
            raise InputError(
                f"wave_count={self.wave_count} applies only to a replayed campaign.",
                "Set responses and estimand, and include the design campaign.",
            )
        if self.responses is not None and self.prior is not None:
            raise InputError(
                f"prior={self.prior} has no effect when responses is set.", "Remove one of them."
            )


@run_workflow.register
def run_backtest(config: BacktestConfig) -> WorkflowResult:
    """Compute the prediction error at each run count. The table holds the errors."""
    study, run_counts = load_study(config.study, config.responses), config.runs or None
    if config.responses is None:
        prior = None if config.prior is None else MixedModel.load(config.prior).prior
        if config.estimand is not None:
            sizing = expected_error(
                study,
                run_counts,
                prior,
                estimand=config.estimand,
                effect_size=config.effect_size,
                users=config.user_counts or None,
                seed=config.seed,
            )
            return WorkflowResult(sizing.report(config.error, power=config.power), sizing.table)
        forecast = expected_error(study, run_counts, prior, seed=config.seed)
        return WorkflowResult(forecast.report(config.error), forecast.table)
    designs: Any = config.designs or None
    if config.estimand is not None:
        named_designs = list_named_designs(config.estimand) | {"campaign": CampaignDesign(config.wave_count)}
        designs = resolve_designs(designs or DEFAULT_ESTIMAND_DESIGNS, named_designs)
    model_names = config.models or (PREDICTORS if config.estimand is None else ["mixed"])
    result = backtest(
        study,
        config.responses,
        run_counts,
        estimand=config.estimand,
        designs=designs,
        models=[create_predictor(name, config.seed) for name in model_names],
        repeats=config.repeats,
        seed=config.seed,
        workers=config.workers,
        columns=config.study.columns,
    )
    report = result.report(config.error)
    is_unreached = config.error is not None and result.runs_needed(config.error)["runs"].isna().all()
    if config.error is not None and is_unreached and config.estimand is None:
        model = MixedModel(seed=config.seed).fit(config.responses, study, config.study.columns)
        report = replace(report, notes=[_describe_shortfall(config.error, model), *report.notes])
    return WorkflowResult(report, result.table)


def _describe_shortfall(error: float, model: MixedModel) -> str:
    """Compare a target `error` that no plan reached with the noise of a `model` of all the responses."""
    noise_sd = model.components["variance"].get("noise", 0.0) ** 0.5
    conclusion = "no number of runs suffices" if error <= noise_sd else "try larger run counts"
    return f"No plan reached an RMSE of {error:.4g}. Noise alone gives about {noise_sd:.3g}, so {conclusion}."
