import shlex

import pytest

from fewruns.cli import main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli():
    """A function that runs a command line and returns its exit status."""
    return lambda command_line: main(shlex.split(command_line))
