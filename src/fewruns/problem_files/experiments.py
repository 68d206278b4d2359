"""The schemas of ``[backtest]`` and ``[simulate]`` jobs."""

from typing import Annotated

from pydantic import Field

from fewruns import workflows
from fewruns.problem_files.estimands import AnyEstimandSchema
from fewruns.problem_files.schema import (
    SCALAR_AS_LIST,
    Count,
    InputFile,
    ParallelSchema,
    ProblemFile,
    StudySchema,
    TableSchema,
)

type Counts = Annotated[list[Count], Field(min_length=1), SCALAR_AS_LIST]
type Names = Annotated[list[str], Field(min_length=1), SCALAR_AS_LIST]


class BacktestSchema(TableSchema):
    responses: InputFile | None = None
    runs: Counts | None = None
    estimand: AnyEstimandSchema | None = None
    wave_count: Count | None = None
    designs: Names | None = None
    models: Names | None = None
    repeats: Count | None = None
    error: float | None = None
    prior: InputFile | None = None
    effect_size: float | None = None
    power: float | None = None
    user_counts: Counts | None = None


class BacktestFile(ProblemFile):
    study: StudySchema = Field(default_factory=StudySchema)
    backtest: BacktestSchema
    solve_options: ParallelSchema = Field(default_factory=ParallelSchema, alias="solve")

    def to_config(self) -> workflows.BacktestConfig:
        return workflows.BacktestConfig(
            study=self.study.to_config(),
            estimand=None if self.backtest.estimand is None else self.backtest.estimand.to_estimand(),
            **self.backtest.to_keywords("estimand"),
            **self.solve_options.to_keywords(),
        )


class SimulateSchema(TableSchema):
    repeats: Count | None = None
    scenarios: Counts | None = None
    noise: float | None = None
    spread: Count | None = None


class SimulateFile(ProblemFile):
    simulate: SimulateSchema
    solve_options: ParallelSchema = Field(default_factory=ParallelSchema, alias="solve")

    def to_config(self) -> workflows.SimulateConfig:
        return workflows.SimulateConfig(**self.simulate.to_keywords(), **self.solve_options.to_keywords())
