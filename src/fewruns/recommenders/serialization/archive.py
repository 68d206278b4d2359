"""The file format of a saved model: a NumPy archive of arrays, and a JSON manifest of their structure.

A manifest node is a JSON scalar or a ``[kind, payload]`` pair. Loading constructs only containers, arrays,
pandas objects and registered dataclasses, and passes a dataclass only its declared fields.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import NDArray

from fewruns.atomic import write_atomically
from fewruns.errors import InputError
from fewruns.recommenders.serialization.migrations import migrate_version_1_record
from fewruns.recommenders.serialization.tags import find_tag, find_type


@dataclass(frozen=True)
class ArchiveFormat:
    """What an archive holds, the latest version of its layout, and how to recreate an unreadable one."""

    name: str
    version: int
    remedy: str


MODEL_FORMAT = ArchiveFormat("fewruns model", 2, "refit and save the model")


def write_archive(
    content: object, path: str | PathLike[str], file_format: ArchiveFormat = MODEL_FORMAT, kind: str = "model"
) -> None:
    """Encode `content` and write it to `path` atomically. `kind` is as in `write_atomically`."""
    arrays: dict[str, NDArray[Any]] = {}
    manifest = {
        "format": file_format.name,
        "version": file_format.version,
        "content": _encode_value(content, arrays),
    }
    arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    with write_atomically(path, kind) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_archive(path: str | PathLike[str], file_format: ArchiveFormat = MODEL_FORMAT) -> object:
    """Return the content of a file that `write_archive` wrote, in this or an earlier format version."""
    try:
        with (
            Path(path).expanduser().open("rb") as file,
            np.lib.npyio.NpzFile(file, allow_pickle=False) as archive,
        ):
            # NumPy stops at the end of the data that a header declares, which can skip the CRC check.
            if (member_name := ZipFile(file).testzip()) is not None:
                raise BadZipFile(member_name)
            manifest = json.loads(archive["manifest"].tobytes())
            if manifest["format"] != file_format.name or manifest["version"] > file_format.version:
                raise InputError(
                    f"{path} is a {manifest['format']} of version {manifest['version']}, "
                    f"but this release reads a {file_format.name} up to version {file_format.version}.",
                    f"Upgrade fewruns, or {file_format.remedy}.",
                )
            return _decode_node(manifest["content"], archive)
    except InputError, MemoryError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}.") from error
    # Each decompressor and parser that a corrupt header can select has its own exception types.
    except Exception as error:
        raise InputError(
            f"{path} is truncated, corrupt or not a saved {file_format.name}.",
            f"Copy the file again, or {file_format.remedy}.",
        ) from error


def _encode_value(value: Any, arrays: dict[str, NDArray[Any]]) -> object:
    """Return the manifest node for `value`, and add the arrays that it contains to `arrays`."""

    def encode_node(kind: str, children: Iterable[object]) -> list[object]:
        return [kind, [_encode_value(child, arrays) for child in children]]

    match value:
        case np.generic():
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case np.ndarray() if not value.dtype.hasobject:
            name = f"array{len(arrays)}"
            arrays[name] = value
            return ["array", name]
        case sp.csr_array():
            return encode_node("sparse", [value.data, value.indices, value.indptr, value.shape])
        case pd.Index():
            return encode_node("index", [*_convert_index(value), value.name])
        case pd.DataFrame():
            return encode_node("table", [{name: pd.Index(column) for name, column in value.items()}])
        case pd.Timestamp():
            return ["time", value.isoformat()]
        case list():
            return encode_node("list", value)
        case tuple():
            return encode_node("tuple", value)
        case dict():
            return encode_node("dict", value.items())
        case _ if tag := find_tag(type(value)):
            return encode_node(
                "object", [tag, {name: getattr(value, name) for name in _get_field_names(value)}]
            )
    raise InputError(
        f"A value of type {type(value).__name__} cannot be saved.",
        "A model and its scorer must be dataclasses. Their fields may be arrays without Python objects, CSR "
        "arrays, numbers, strings, lists, tuples, dicts, and dataclasses decorated with @serializable(tag).",
    )


def _convert_index(index: pd.Index) -> tuple[object, str | None]:
    """Return encodable values and their dtype. Other types, such as intervals, become strings."""
    if isinstance(index.dtype, np.dtype) and index.dtype != object:
        return index.to_numpy(), str(index.dtype)
    values = [None if is_na else value for value, is_na in zip(index.tolist(), index.isna(), strict=True)]
    if all(isinstance(value, int | float | str | np.number | pd.Timestamp | None) for value in values):
        return values, _get_dtype_name(index.dtype)
    return [None if value is None else str(value) for value in values], "str"


def _get_dtype_name(dtype: object) -> str | None:
    """Return the name of `dtype`, or None, which infers it on loading, if pandas cannot parse the name."""
    try:
        return str(pd.api.types.pandas_dtype(str(dtype)))
    except TypeError, NotImplementedError:
        return None


def _decode_node(node: object, arrays: Mapping[str, NDArray[Any]]) -> Any:
    """Return the value of a manifest node."""
    if not isinstance(node, list):
        return node
    kind, payload = node
    if kind == "array":
        return arrays[payload]
    if kind == "time":
        return pd.Timestamp(payload)
    match kind, [_decode_node(child, arrays) for child in payload]:
        case "list", values:
            return values
        case "tuple", values:
            return tuple(values)
        case "dict", pairs:
            return dict(pairs)
        case "sparse", [data, indices, indptr, shape]:
            matrix = sp.csr_array((data, indices, indptr), shape=shape)
            matrix.check_format(full_check=True)  # SciPy's kernels do not check bounds.
            return matrix
        case "index", [values, dtype, name]:
            return pd.Index(values, dtype=dtype, name=name, tupleize_cols=False)
        case "table", [columns]:
            return pd.DataFrame(columns)
        case "object", [str(tag), dict(field_values)]:
            return _build_dataclass(tag, field_values)
        case "record", [str(module), str(class_name), dict(field_values)]:
            return _build_dataclass(*migrate_version_1_record(module, class_name, field_values))
    raise ValueError(f"Malformed manifest node of kind {kind!r}.")


def _build_dataclass(tag: str, field_values: dict[str, object]) -> object:
    if (cls := find_type(tag)) is None:
        raise InputError(
            f"The saved model uses the class {tag}, which is not defined in this process "
            "as a concrete, serializable dataclass.",
            "Import or define that class before calling load.",
        )
    field_names = _get_field_names(cls)
    required_names = {
        field.name for field in fields(cls) if field.default is field.default_factory is MISSING
    }
    if not required_names.intersection(field_names) <= field_values.keys() <= set(field_names):
        raise InputError(
            f"The saved {tag} has the fields {list(field_values)}, but {cls.__name__} has {field_names}.",
            "Load it with the class definition that saved it, or refit and save the model.",
        )
    return cls(**field_values)


def _get_field_names(dataclass: Any) -> list[str]:
    """Return the constructor fields of a dataclass or of an instance of one."""
    return [field.name for field in fields(dataclass) if field.init]
