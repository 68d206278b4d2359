"""The schema of an estimand: its text form, or a table whose `kind` names a class of `fewruns.estimands`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fewruns.estimands import Estimand, parse_estimand
from fewruns.estimands.declarations import Generalisation
from fewruns.estimands.parsing import ESTIMAND_TYPES
from fewruns.problem_files.schema import CellSelection, Count, GroupColumns, Scalar, TableSchema


class EstimandSchema(TableSchema):
    """The keys that every estimand has. Those other than `kind` are arguments."""

    kind: str
    where: CellSelection | None = None
    generalise_to: Generalisation | None = None

    def to_estimand(self) -> Estimand:
        """Convert the table to an estimand."""
        keywords = {
            key: value.to_estimand() if isinstance(value, EstimandSchema) else value
            for key, value in self.to_keywords("kind").items()
        }
        return ESTIMAND_TYPES[self.kind](**keywords)


class MeansSchema(EstimandSchema):
    kind: Literal["Means"]
    by: GroupColumns


class SlopesSchema(EstimandSchema):
    kind: Literal["Slopes"]
    covariate: str
    by: GroupColumns | None = None
    adjust: bool = True


class ContrastsSchema(EstimandSchema):
    kind: Literal["Contrasts"]
    by: GroupColumns | SlopesSchema
    against: Scalar | list[Scalar] | None = None
    within: GroupColumns | None = None


class TopKSchema(EstimandSchema):
    kind: Literal["TopK"]
    by: GroupColumns
    k: Count = 1
    lowest: bool = False


def _convert_to_table(value: object) -> Any:
    """Convert an estimand to its table, so that a file in its `where` is resolved like any other."""
    if not isinstance(value, Estimand):
        return list(value) if isinstance(value, tuple) else value
    arguments = {key: _convert_to_table(item) for key, item in vars(value).items() if item is not None}
    return {"kind": type(value).__name__, **arguments}


type AnyEstimandSchema = Annotated[
    MeansSchema | ContrastsSchema | SlopesSchema | TopKSchema,
    Field(discriminator="kind"),
    BeforeValidator(
        lambda value: _convert_to_table(parse_estimand(value)) if isinstance(value, str) else value
    ),
]
