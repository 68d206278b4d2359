"""The schema of ``[campaign]`` jobs."""

from typing import Annotated, Literal

from pydantic import Field

from fewruns import workflows
from fewruns.problem_files.allocate import AnyRuleSchema, PlanSheetSchema, SecondarySchema
from fewruns.problem_files.estimands import AnyEstimandSchema
from fewruns.problem_files.schema import (
    SCALAR_AS_LIST,
    Count,
    InputFiles,
    NameOrFile,
    ProblemFile,
    SeedSchema,
    StudySchema,
    TableSchema,
)


class CampaignSchema(TableSchema):
    estimand: AnyEstimandSchema
    runs: Count | None = None
    done: InputFiles | None = None
    wave_count: Count | None = None
    max_se: float | None = None
    confidence: float | None = None
    family: str | None = None
    limits: list[Annotated[float, Field(allow_inf_nan=True)]] | None = None
    levels: list[str] | list[float] | None = None
    secondary: SecondarySchema | None = None
    tolerance: float | None = None
    order: Literal["counterbalanced", "random"] | None = None
    withdrawn: Annotated[list[str | int], SCALAR_AS_LIST] | None = None


class WaveSheetSchema(PlanSheetSchema):
    format: Literal["csv", "tsv", "xlsx"] = "csv"


class CampaignSolveSchema(SeedSchema):
    solver: NameOrFile | list[NameOrFile] | None = None


class CampaignFile(ProblemFile):
    study: StudySchema
    campaign: CampaignSchema
    rules: list[AnyRuleSchema] = Field(default_factory=list)
    sheet: WaveSheetSchema = Field(default_factory=WaveSheetSchema)
    solve_options: CampaignSolveSchema = Field(default_factory=CampaignSolveSchema, alias="solve")

    def to_config(self) -> workflows.CampaignConfig:
        campaign, secondary = self.campaign, self.campaign.secondary
        options = campaign.to_keywords("estimand", "done", "secondary", "withdrawn")
        if "" in self.read and (levels := self.read[""].levels):
            options.setdefault("levels", levels)
        return workflows.CampaignConfig(
            study=self.study.to_config(),
            estimand=campaign.estimand.to_estimand(),
            rules=tuple(table.to_rule() for table in self.rules),
            done=campaign.done or (),
            secondary=None if secondary is None else secondary.to_config(),
            solver=self.solve_options.solver,
            options=options | {"seed": self.solve_options.seed},
            withdrawn=campaign.withdrawn or (),
            sheet=workflows.SheetConfig(**self.sheet.to_keywords("format")),
            sheet_format=self.sheet.format,
        )
