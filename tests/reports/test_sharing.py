"""Reports that are built from threads, and what a page discloses."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import matplotlib as mpl
import numpy as np
import pandas as pd

import fewruns as fr
from fewruns.reports import Report, charts


def test_concurrent_pages_are_identical_and_leave_rcparams_unchanged():
    barrier = threading.Barrier(2)

    def draw_line(axes):
        # The threads overlap here unless rendering is serialised.
        with suppress(threading.BrokenBarrierError):
            barrier.wait(timeout=0.5)
        axes.plot([1, 2])

    report, expected_parameters = Report("Line", charts={"Line": draw_line}), dict(mpl.rcParams)
    with ThreadPoolExecutor(2) as pool:
        pages = list(pool.map(Report.to_html, [report] * 2))
    assert dict(mpl.rcParams) == expected_parameters
    assert pages == [report.to_html()] * 2


def test_estimate_page_lists_users_only_on_request():
    counts = pd.DataFrame(np.random.default_rng(0).poisson(3, (8, 6)) + 1).rename(index="person-{}".format)
    usage = fr.Usage.from_matrix(counts, np.ones((8, 1)))
    result = fr.estimate(usage, fr.LabelBudget(usage, 6).solve().draw(), pd.Series([0, 1] * 3))
    assert "person-" not in result.to_html()
    assert "person-7" in result.to_html(include_users=True)


def test_page_heat_map_depends_on_user_ids_only_on_request():
    first, second = (
        Report("Map", charts={"Map": partial(charts.heat_map, values=np.eye(2), label="x", rows=users)})
        for users in (["ada", "bob"], ["cy", "di"])
    )
    assert first.to_html() == second.to_html()
    assert first.to_html(include_users=True) != second.to_html(include_users=True)
