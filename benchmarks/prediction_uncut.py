"""Prediction: accuracy on the uncut studies

The same comparison as on the studies cut to 30 users, with every user kept.
"""

from functools import partial

from .frame import Case
from .prediction import benchmark_real_studies

CASES = [Case("3 repeats", partial(benchmark_real_studies, None, 3), timeout=3600)]
