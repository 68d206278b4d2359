"""The schema of ``[predict]`` jobs."""

from typing import Annotated

from pydantic import Field

from fewruns import workflows
from fewruns.problem_files.estimands import AnyEstimandSchema
from fewruns.problem_files.schema import Count, InputFile, InputFiles, ProblemFile, StudySchema, TableSchema


class PredictSchema(TableSchema):
    responses: InputFiles
    model: str | None = None
    cells: InputFile | None = None
    estimand: AnyEstimandSchema | None = None
    level: float | None = None
    family: str | None = None
    limits: list[Annotated[float, Field(allow_inf_nan=True)]] | None = None
    draw_count: Count | None = None


class BestTasksSchema(TableSchema):
    n: Count | None = None
    lowest: bool | None = None
    by: str | None = None
    include_seen: bool | None = None


class PredictFile(ProblemFile):
    study: StudySchema = Field(default_factory=StudySchema)
    predict: PredictSchema
    best: BestTasksSchema | None = None

    def to_config(self) -> workflows.PredictConfig:
        return workflows.PredictConfig(
            study=self.study.to_config(),
            best=None if self.best is None else workflows.BestTasksConfig(**self.best.to_keywords()),
            estimand=None if self.predict.estimand is None else self.predict.estimand.to_estimand(),
            **self.predict.to_keywords("estimand"),
            **self.solve_options.to_keywords(),
        )
