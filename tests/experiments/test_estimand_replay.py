import logging

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import fewruns as fr
from fewruns.estimands import Means, TopK
from fewruns.experiments.estimand_replay import replay_design, score_estimates

STUDY = fr.Study(6, 12)
RESPONSES = np.random.default_rng(0).normal(np.array([0, 3, 1, 2.5, -1, 2])[:, None], 1, (6, 12))
DESIGNS = {"campaign": fr.CampaignDesign(wave_count=2), "balanced": fr.Design(method="random")}


def run_backtest(**options):
    return fr.backtest(
        STUDY, RESPONSES, [18, 66], estimand=Means("user"), designs=DESIGNS, repeats=1, **options
    )


@pytest.fixture(scope="module")
def result():
    return run_backtest()


def test_backtest_estimand_error_falls_with_runs_and_is_plotted(result):
    errors = result.table.pivot(index="runs", columns="design", values="rmse")
    assert (errors.loc[66] < 0.5 * errors.loc[18]).all()
    (axes,) = result.plot().axes
    assert [line.get_ydata().tolist() for line in axes.lines] == [errors[name].tolist() for name in DESIGNS]


def test_backtest_estimand_on_dask_equals_serial_result(result):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, protocol="tcp", **options
    ) as cluster:
        assert_frame_equal(run_backtest(workers=cluster.scheduler_address).scores, result.scores)


@pytest.mark.parametrize("lowest", [False, True])
def test_score_estimates_aligns_sorted_top_k_rows_with_their_truths(lowest):
    estimand = TopK("user", k=2, lowest=lowest)
    estimates = replay_design(DESIGNS["balanced"], estimand, fr.MixedModel(), STUDY, RESPONSES, 12, seed=0)
    table, complete_table = estimates.table.set_index("user"), RESPONSES[::-1]
    truths = pd.Series(complete_table.mean(axis=1))
    best = truths.nsmallest(2) if lowest else truths.nlargest(2)
    assert score_estimates(estimates, STUDY, complete_table) == pytest.approx(
        {
            "rmse": np.sqrt(((table["estimate"] - truths) ** 2).mean()),
            "coverage": truths[table.index].between(table["lower"], table["upper"]).mean(),
            "regret": abs(best.mean() - truths[table.index[:2]].mean()),
        }
    )


def test_backtest_estimand_never_measures_missing_cell():
    responses = np.where(np.eye(6, 12), np.nan, RESPONSES)
    result = fr.backtest(STUDY, responses, 60, estimand="Means(user)", repeats=1)
    assert result.table["design"].tolist() == ["campaign", "estimand", "balanced"]
    assert (result.table["rmse"] < 0.3).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"designs": "campaign"}, "needs an estimand"),
        ({"estimand": Means("user"), "models": fr.PRIME()}, "cannot estimate"),
    ],
)
def test_backtest_rejects_design_or_model_that_does_not_apply(options, message):
    with pytest.raises(fr.InputError, match=message):
        fr.backtest(STUDY, RESPONSES, 20, **options)
