"""The simulate workflow: compare designs and models on the allocation paper's generated studies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fewruns.experiments.parallel import Workers
from fewruns.experiments.scenarios import SCENARIOS
from fewruns.experiments.simulation import error_spread, simulate
from fewruns.validation import validate_count
from fewruns.workflows.base import WorkflowConfig, WorkflowResult, run_workflow


@dataclass(frozen=True, kw_only=True)
class SimulateConfig(WorkflowConfig):
    """The arguments of `simulate`.

    `scenarios` holds 1-based indices, or is empty for all. `spread` adds the paper's Figure 5, with that
    many designs of each kind.
    """

    repeats: int = 30
    scenarios: Sequence[int] = ()
    noise: float = 0.1
    spread: int | None = None
    seed: int = 0
    workers: Workers = 1


@run_workflow.register
def run_simulate(config: SimulateConfig) -> WorkflowResult:
    """Run the simulation. The table holds each method's error."""
    numbers = {validate_count(number, "scenario", maximum=len(SCENARIOS)) for number in config.scenarios}
    scenarios = [SCENARIOS[number - 1] for number in sorted(numbers)] or SCENARIOS
    design_count = None if config.spread is None else validate_count(config.spread, "spread")
    result = simulate(config.repeats, scenarios, noise=config.noise, seed=config.seed, workers=config.workers)
    report = result.report()
    if design_count is not None:
        spread = error_spread(design_count, noise=config.noise, seed=config.seed, workers=config.workers)
        report = replace(
            report,
            tables={**report.tables, **spread.tables},
            charts={**report.charts, **spread.charts},
            printed_tables=[*report.printed_tables, *spread.printed_tables],
        )
    return WorkflowResult(report, result.table)
