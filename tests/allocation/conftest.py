"""Fixtures for the allocation tests."""

import pytest

import fewruns as fr
from tests.allocation.reference import generate_tables


@pytest.fixture
def study():
    """A study of 8 users with an age, and 6 tasks with a chart type."""
    return fr.Study(*generate_tables())
