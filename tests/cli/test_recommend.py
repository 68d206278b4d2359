"""`fewruns recommend`."""

from pathlib import Path

import pandas as pd
import pytest

import fewruns as fr

RATINGS = fr.generate_ratings(60, 30, 700)


@pytest.fixture(autouse=True)
def input_files(tmp_path):
    RATINGS[:600].to_csv(tmp_path / "ratings.csv", index=False)


def test_recommend_matches_python_api(run_cli, capsys):
    RATINGS[600:].to_csv("test.csv", index=False)
    flags = "-n 3 --set factors=4 --set weight=0.5 --test test.csv --out top.csv --report top.html"
    assert run_cli(f"recommend ratings.csv {flags}") == 0
    expected = fr.SVDpp(4, missing=fr.missing.Weighted(0.5)).fit(RATINGS[:600]).recommend(3)
    pd.testing.assert_frame_equal(pd.read_csv("top.csv"), expected)
    assert "test ndcg@3" in capsys.readouterr().out
    assert "Convergence" in Path("top.html").read_text()


def test_recommend_loaded_model_uses_fallback_only_for_unknown_users(run_cli, capsys):
    Path("new.csv").write_text("user,item,rating\nann,3,5\nann,4,4\n")
    Path("users.csv").write_text("user\nann\nbob\n")
    assert run_cli("recommend --ratings ratings.csv --model ease --save model.npz") == 0
    assert run_cli("recommend --load model.npz --fold-in new.csv --users users.csv -n 1 --out top.csv") == 0
    assert pd.read_csv("top.csv").set_index("user")["fallback"].to_dict() == {"ann": False, "bob": True}
    assert "1 of the users" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("", "Neither ratings nor load"),
        ("ratings.csv --load model.npz", "ratings would have no effect"),
        ("ratings.csv --model eas", 'Did you mean "ease"'),
        ("ratings.csv --set factor=3", 'Did you mean "factors"'),
        ("ratings.csv --set factors", "NAME=VALUE"),
        ("ratings.csv --set factors=many", "an integer"),
        ("ratings.csv --model tune --set factors=3", "cannot be set"),
        ("ratings.csv --save ratings.csv", "one of the inputs"),
        (". --out ratings.csv", "one of the inputs"),
        ("--load ratings.csv", "not a saved fewruns model"),
    ],
)
def test_recommend_invalid_flags_exit_with_status_1(flags, expected_message, run_cli, capsys):
    assert run_cli(f"recommend {flags}") == 1
    assert expected_message in capsys.readouterr().err


def test_recommend_weighs_recency_unless_switched_off(run_cli):
    ratings = fr.generate_ratings(200, 100, 4000, drift=1)
    ratings.rename(columns={"time": "When"}).to_csv("log.csv", index=False)
    model = fr.MostPopular().fit(ratings)
    for flags, recency in (("--column time=When", True), ("--column time=When --no-recency", False)):
        assert run_cli(f"recommend log.csv --model popular {flags} --out top.csv") == 0
        pd.testing.assert_frame_equal(pd.read_csv("top.csv"), model.recommend(recency=recency))
    assert not model.recommend().equals(model.recommend(recency=False))


def test_recommend_similar_to_matches_python_api(run_cli):
    assert run_cli("recommend ratings.csv --model ease --similar-to 3 7 -n 2 --out similar.csv") == 0
    table = pd.read_csv("similar.csv")
    assert table.pop("similar_to").tolist() == [3, 3, 7, 7]
    pd.testing.assert_frame_equal(table[:2], fr.EASE().fit(RATINGS[:600]).find_similar_items(3, 2))


def test_recommend_with_item_covariates_scores_new_items(run_cli):
    items = pd.DataFrame({"item": range(33), "genre": list("abc") * 11})
    items[:31].to_csv("items.csv", index=False)
    items[::-1].to_csv("more_items.csv", index=False)
    Path("new.csv").write_text("user,item,rating\n999,32,5\n0,31,4\n")
    assert run_cli("recommend ratings.csv --item-covariates items.csv --save model.npz --out top.csv") == 0
    study = fr.Study(RATINGS[:600]["user"].unique(), items[:31])
    model = fr.SVDpp(missing=fr.missing.Weighted()).fit(RATINGS[:600], study)
    pd.testing.assert_frame_equal(pd.read_csv("top.csv"), model.recommend())

    Path("load.toml").write_text(
        "recommend = { load = 'model.npz', item_covariates = 'more_items.csv', fold_in = 'new.csv', n = 40 }"
    )
    assert run_cli("run load.toml --out all.csv") == 0
    expected = model.fold_in("new.csv", study.extend([999], items[::-1])).recommend(40)
    pd.testing.assert_frame_equal(pd.read_csv("all.csv"), expected, atol=1e-5)


def test_recommend_with_ordrec_matches_python_api(run_cli):
    assert run_cli("recommend ratings.csv --model ordrec --out top.csv") == 0
    pd.testing.assert_frame_equal(pd.read_csv("top.csv"), fr.OrdRec().fit(RATINGS[:600]).recommend())
