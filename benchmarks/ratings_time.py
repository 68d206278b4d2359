"""Recommending by time.

The earliest 90% of the ratings train the default model, and binary NDCG@10 is scored on the rest, for the
users who are in both parts. The method was developed on earlier windows of the training rows and on
generated data; the test rows were also scored once with a version that did not smooth the lifts, which gave
0.136 and 0.262. MovieLens 100K is by GroupLens Research, and MovieTweetings by Dooms, De Pessemier and
Martens (2013). Generated ratings are 1,000 users × 2,000 items, or for 10M, 100,000 × 20,000; peak memory
includes making them. The random splits are those of "Recommending on MovieLens", with the time column kept,
scored by `evaluate`.
"""

from functools import partial

import numpy as np
import pandas as pd

import fewruns as fr
from fewruns.recommenders.registry import create_model

from .frame import Case, find_shared_data, measure_call
from .ratings_inputs import SIZES, SPLIT_SEEDS, compute_ndcg, fetch_movielens


def load_movielens():
    return pd.read_csv(fetch_movielens() / "u.data", sep="\t", names=["user", "item", "rating", "time"])


def load_movietweetings():
    table = pd.read_csv(find_shared_data("ratings/movietweetings/ratings.csv.gz"))
    return table.rename(columns={"timestamp": "time"})


def shuffle_times(load_ratings):
    table = load_ratings()
    return table.assign(time=np.random.default_rng(0).permutation(table["time"]))


def compute_binary_ndcg(lists, test):
    """Compute binary NDCG@10, independently of fewruns."""
    hits = lists.merge(test, on=["user", "item"])
    gains = (1 / np.log2(1 + hits["rank"])).groupby(hits["user"]).sum()
    ideal_gains = np.cumsum(1 / np.log2(np.arange(2, 12)))
    ideal = test.groupby("user").size().clip(upper=10).map(lambda count: ideal_gains[count - 1])
    return float((gains / ideal).fillna(0).mean())


def benchmark_time_split(load_ratings, name):
    table = load_ratings().sort_values("time", kind="stable")
    train, test = table[: len(table) * 9 // 10], table[len(table) * 9 // 10 :]
    test = test[test["user"].isin(train["user"])]
    model = measure_call(lambda: create_model(name).fit(train), lambda: create_model(name).fit(train[:2_000]))
    trend = model.fit_result.trend
    return {
        **{
            column: compute_binary_ndcg(model.recommend(10, users=test["user"], recency=recency), test)
            for column, recency in (("NDCG@10", True), ("Without recency", False))
        },
        "Half-life, strength": f"{trend.half_life:.1%}, {trend.strength:g}" if trend else "no trend",
    }


def benchmark_random_splits():
    rows = []
    for seed in SPLIT_SEEDS:
        table = load_movielens().iloc[np.random.default_rng(seed).permutation(100_000)]
        model, test = create_model("weighted").fit(table[:80_000]), table[80_000:]
        rows.append(
            {
                "evaluate": fr.evaluate(model, test, "ndcg@5").item(),
                "recommend(recency=False)": compute_ndcg(model.recommend(5, recency=False), test),
                "recommend()": compute_ndcg(model.recommend(5), test),
            }
        )
    return pd.DataFrame(rows).mean().to_dict()


def benchmark_large_fit():
    table = fr.generate_ratings(*SIZES["10M"], rank=12, drift=0.9, seed=2027)
    model = measure_call(
        lambda: create_model("weighted").fit(table), lambda: create_model("weighted").fit(table[:500])
    )
    return {"Has a trend": model.fit_result.trend is not None}


def build_split_case(label, load_ratings, name="weighted", target=""):
    return Case(
        f"{label}, {name}", partial(benchmark_time_split, load_ratings, name), table="By time", target=target
    )


CASES = [
    build_split_case("MovieTweetings", load_movietweetings, target="≥ 0.13"),
    *(build_split_case("MovieTweetings", load_movietweetings, name) for name in ("random-sample", "popular")),
    build_split_case("MovieLens", load_movielens, target="≥ 0.28"),
    *(build_split_case("MovieLens", load_movielens, name) for name in ("random-sample", "ease", "popular")),
    build_split_case("MovieLens with shuffled times", partial(shuffle_times, load_movielens)),
    *(
        build_split_case(
            f"Generated, drift {drift}", partial(fr.generate_ratings, *SIZES["100k"], drift=drift, seed=2027)
        )
        for drift in (0, 0.4, 0.9)
    ),
    Case("MovieLens, weighted", benchmark_random_splits, table="NDCG@5 on random splits"),
    Case("10M, weighted", benchmark_large_fit, table="Size", target="30 s, 1.5 GB", timeout=900),
]
