"""The Pyomo MILP as an LP or MPS file."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable
from contextlib import nullcontext
from pathlib import Path

import pyomo.environ as pyo
from pyomo.core.base.component import ComponentData

from fewruns.allocation.formulations.named_rows import unpack_group
from fewruns.solving.pyomo_backends import negate_objective
from fewruns.solving.pyomo_models import lock_pyomo

# CBC reads names of up to 100 characters, including the prefix and suffix that Pyomo adds.
_MAX_RULE_CHARACTERS = 50
_MAX_GROUP_CHARACTERS = 30


def write_model(model: pyo.ConcreteModel, path: Path, file_format: str) -> None:
    """Write `model` in the `file_format` "lp" or "mps". MPS has no portable sense, so it always minimises."""
    labels = _build_labels(model)
    options: dict[str, object] = {
        "labeler": lambda item: labels.get(id(item)) or _format_identifier(item.name)
    }
    if file_format == "mps":
        options["skip_objective_sense"] = True
    is_negated = file_format == "mps" and not model.objective.is_minimizing()
    with lock_pyomo(), negate_objective(model.objective) if is_negated else nullcontext():
        model.write(str(path), format=file_format, io_options=options)


def _build_labels(model: pyo.ConcreteModel) -> dict[int, str]:
    """Return unique labels by component id: ``z(u_t)`` by index, and each row by its rule and group."""
    cells = itertools.product(range(len(model.users)), range(len(model.tasks)))
    labels = {id(z): f"z({user}_{task})" for z, (user, task) in zip(model.z.values(), cells, strict=True)}
    label_counts = Counter[str]()
    row: ComponentData
    for key, row in model.rules.items():
        name, *group = unpack_group(key)
        label = _format_identifier(name)[:_MAX_RULE_CHARACTERS]
        if group:
            label += f"({'_'.join(map(_format_identifier, group))[:_MAX_GROUP_CHARACTERS]})"
        label_counts[label] += 1
        labels[id(row)] = label if label_counts[label] == 1 else f"{label}.{label_counts[label]}"
    return labels


def _format_identifier(text: Hashable) -> str:
    """Reduce `text` to ASCII letters, digits and underscores, which have no meaning in either format."""
    ascii_text = unicodedata.normalize("NFKD", str(text)).encode("ascii", "ignore").decode()
    return "_".join(re.findall("[A-Za-z0-9]+", ascii_text)) or "_"
