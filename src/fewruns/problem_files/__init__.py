"""Problem files: TOML is parsed into the same workflow configs as the command line's flags."""

from fewruns.problem_files.reading import load, read

__all__ = ["load", "read"]
