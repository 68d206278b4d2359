"""Saved models: a NumPy archive of plain arrays with a JSON manifest. Nothing is pickled."""

from fewruns.recommenders.serialization.archive import read_archive, write_archive
from fewruns.recommenders.serialization.tags import register_type, serializable

__all__ = ["read_archive", "register_type", "serializable", "write_archive"]
