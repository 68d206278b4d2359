"""The label workflow: optimise the inclusion probabilities, draw a sample and build its label sheet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fewruns.labelling import LabelBudget, RowPrecision
from fewruns.labelling.sheets import build_draw_report, build_sheet
from fewruns.workflows.base import SolveConfig, WorkflowConfig, WorkflowResult, run_workflow
from fewruns.workflows.usage import PopulationConfig, load_population


@dataclass(frozen=True, kw_only=True)
class LabelBudgetConfig:
    """The arguments of `LabelBudget`, apart from the usage."""

    budget: float | None = None
    max_se: float | None = None
    cost: float | str | None = None
    loss: str | Mapping[str, float] = "fitted"
    labelled: Path | None = None
    labels: Sequence[Path] | None = None
    floor: float = 0.0


@dataclass(frozen=True, kw_only=True)
class RowPrecisionConfig:
    """The arguments of `RowPrecision`, apart from the usage."""

    max_se: float | str
    cost: float | str | None = None


@dataclass(frozen=True, kw_only=True)
class LabelConfig(WorkflowConfig):
    """A labelling problem, its solve options, and the seed of the draw."""

    artefacts = ("sample",)

    usage: PopulationConfig
    problem: LabelBudgetConfig | RowPrecisionConfig
    solve: SolveConfig = field(default_factory=SolveConfig)
    seed: int = 0


@run_workflow.register
def run_label(config: LabelConfig) -> WorkflowResult:
    """Solve the labelling problem and draw a sample. The table is the label sheet."""
    plan = build_labelling_problem(config).solve(**vars(config.solve))
    sample = plan.draw(config.seed)
    return WorkflowResult(build_draw_report(plan, sample), build_sheet(plan.usage, sample), sample=sample)


def build_labelling_problem(config: LabelConfig) -> LabelBudget | RowPrecision:
    """Read the inputs and return the unsolved problem."""
    problem_type: Any = LabelBudget if isinstance(config.problem, LabelBudgetConfig) else RowPrecision
    problem: LabelBudget | RowPrecision = problem_type(load_population(config.usage), **vars(config.problem))
    return problem
