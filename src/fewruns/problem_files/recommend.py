"""The schema of ``[recommend]`` jobs."""

from pydantic import Field

from fewruns import workflows
from fewruns.problem_files.schema import Count, InputFile, ParallelSchema, ProblemFile, TableSchema


class RecommendSchema(TableSchema):
    ratings: InputFile | None = None
    columns: dict[str, str] | None = None
    model: str | None = None
    settings: dict[str, bool | int | float | str] | None = None
    load: InputFile | None = None
    fold_in: InputFile | None = None
    n: Count | None = None
    users: InputFile | None = None
    candidates: InputFile | None = None
    exclude: InputFile | None = None
    recency: bool | None = None
    similar_to: list[int | str] | int | str | None = None
    user_covariates: InputFile | None = None
    item_covariates: InputFile | None = None
    test: InputFile | None = None


class RecommendFile(ProblemFile):
    recommend: RecommendSchema
    solve_options: ParallelSchema = Field(default_factory=ParallelSchema, alias="solve")

    def to_config(self) -> workflows.RecommendConfig:
        return workflows.RecommendConfig(**self.recommend.to_keywords(), **self.solve_options.to_keywords())
