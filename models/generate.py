"""Generate the synthetic data of the example problems from fixed seeds."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit, softmax

import fewruns as fr

MODELS_DIRECTORY = Path(__file__).parent
CHARTS = ["bar", "line", "pie", "scatter", "heat_map", "table"]
QUESTIONS = ["read_value", "find_extreme", "compare", "see_trend"]
AREAS = ["optimisation", "simulation", "statistics", "logistics"]
TOPICS = ["news", "sport", "shopping", "games", "travel", "health"]


def write_tables(example: str, **tables: pd.DataFrame) -> None:
    directory = MODELS_DIRECTORY / example
    directory.mkdir(exist_ok=True)
    for name, table in tables.items():
        table.to_csv(directory / f"{name}.csv", index=False, lineterminator="\n")


def build_ids(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{number:0{len(str(count))}}" for number in range(1, count + 1)]


def to_long_form(matrix: np.ndarray, users: ArrayLike, items: ArrayLike, columns: list[str]) -> pd.DataFrame:
    rows, column_indices = np.nonzero(matrix)
    values = np.asarray(users)[rows], np.asarray(items)[column_indices], matrix[rows, column_indices]
    return pd.DataFrame(dict(zip(columns, values, strict=True)))


def generate_chart_study(rng: np.random.Generator, size: int = 40) -> None:
    """Users answer questions about charts. The response is the logarithm of the seconds they take."""
    users = pd.DataFrame(
        {
            "user": build_ids("u", size),
            "age": rng.integers(19, 70, size),
            "experience": rng.choice(["novice", "regular", "expert"], size, p=[0.45, 0.35, 0.2]),
        }
    )
    tasks = pd.MultiIndex.from_product([CHARTS, QUESTIONS], names=["chart", "question"]).to_frame(index=False)
    tasks.insert(0, "task", tasks.chart + "-" + tasks.question)
    tasks["points"] = rng.choice([6, 12, 24, 48], len(tasks))

    chart, question = np.divmod(np.arange(len(tasks)), len(QUESTIONS))
    skill = users.experience.map({"novice": 0.0, "regular": 0.2, "expert": 0.45})
    user_effect = 0.008 * (users.age - 40) - skill + rng.normal(0, 0.2, size)
    difficulty = rng.normal(0, 0.3, 6)[chart] + rng.normal(0, 0.2, 4)[question] + 0.01 * tasks.points
    interaction = rng.normal(0, 0.25, (size, 2)) @ rng.normal(0, 0.7, (2, len(CHARTS)))
    mean = 2.5 + np.add.outer(user_effect.to_numpy(), difficulty.to_numpy()) + interaction[:, chart]
    measured = rng.normal(mean, 0.15).round(3)
    complete = to_long_form(measured, users.user, tasks.task, ["user", "task", "response"])

    # Each group of four users partitions a permutation of the tasks, which keeps the design balanced.
    order, task_order = rng.permutation(size), rng.permutation(len(tasks))
    assignments = rng.spawn(1)[0].permuted(np.tile(task_order, (size // 4, 1)), axis=1).reshape(size, 6)
    first_wave = complete.iloc[np.sort(order[:, None] * len(tasks) + assignments, axis=None)]
    write_tables("chart-study", users=users, tasks=tasks, responses=first_wave, complete=complete)
    write_tables("second-wave", users=users, tasks=tasks, responses=first_wave)

    fee = users.experience.map({"novice": 1.0, "regular": 1.5, "expert": 3.0})
    pairs = complete[["user", "task"]].assign(cost=np.outer(fee, 1 + tasks.points / 24).ravel().round(2))
    pairs["available"] = (rng.random(len(pairs)) > 0.1).astype(int)
    write_tables("costs-and-quotas", users=users, tasks=tasks, pairs=pairs)


def generate_browsing_log(rng: np.random.Generator, size: int = 150, sites: int = 300) -> None:
    """Users visit sites. A site's label says whether it tracks its visitors."""
    users = pd.DataFrame(
        {
            "user": build_ids("p", size),
            "age": rng.integers(18, 80, size),
            "region": rng.choice(["north", "south", "west"], size),
        }
    )
    topic = rng.integers(len(TOPICS), size=sites)
    items = pd.DataFrame({"item": build_ids("site", sites), "topic": np.take(TOPICS, topic)})
    topic_effect = np.linspace(-1, 1, len(TOPICS))
    interest = np.outer((users.age - 48) / 18, topic_effect) + rng.normal(0, 0.5, (size, len(TOPICS)))
    probabilities = softmax(interest[:, topic] - 1.3 * np.log(rng.permutation(sites) + 2), axis=1)
    visits = rng.multinomial(rng.integers(20, 120, size), probabilities)
    counts = to_long_form(visits, users.user, items.item, ["user", "item", "count"])
    labels = items[["item"]].assign(label=(rng.random(sites) < expit(2 * topic_effect[topic])).astype(int))
    visited = visits.any(axis=0)
    write_tables("label-budget", counts=counts, users=users, items=items[visited], labels=labels[visited])
    sample = fr.load(MODELS_DIRECTORY / "label-budget").solve().draw(seed=0)
    write_tables("label-budget", filled=labels[labels.item.isin(sample.items)])
    sample.save(MODELS_DIRECTORY / "label-budget" / "filled.sample.json")
    write_tables("row-precision", counts=counts, users=users)


def generate_film_ratings(rng: np.random.Generator, size: int = 200, films: int = 100) -> None:
    """Users rate films, and mostly those that they expected to like."""
    preference = rng.normal(size=(size, 3)) @ rng.normal(0, 0.6, (3, films)) + rng.normal(0, 0.4, films)
    seen = rng.random(preference.shape) < expit(1.3 * preference + rng.normal(-2.4, 0.7, films))
    stars = np.clip(np.round(2.8 + 0.8 * preference + rng.normal(0, 0.5, preference.shape)), 1, 5).astype(int)
    ratings = to_long_form(
        stars * seen, build_ids("u", size), build_ids("film", films), ["user", "item", "rating"]
    )
    write_tables("top-n", ratings=ratings)


def generate_reviewer_assignment(
    rng: np.random.Generator, reviewer_count: int = 30, paper_count: int = 120
) -> None:
    """Reviewers score papers. Affinity is higher within a research area, and some pairs have a conflict."""
    reviewers = pd.DataFrame(
        {
            "user": build_ids("r", reviewer_count),
            "senior": (rng.permutation(reviewer_count) < 0.4 * reviewer_count).astype(int),
            "capacity": rng.choice([10, 16, 18], reviewer_count),
        }
    )
    reviewer_areas, paper_areas = (rng.integers(len(AREAS), size=n) for n in (reviewer_count, paper_count))
    papers = pd.DataFrame({"task": build_ids("paper", paper_count), "area": np.take(AREAS, paper_areas)})
    is_same_area = np.equal.outer(reviewer_areas, paper_areas)
    affinity = expit(2.5 * is_same_area + rng.normal(-1.5, 0.9, is_same_area.shape))
    pairs = pd.MultiIndex.from_product([reviewers.user, papers.task]).to_frame(index=False)
    pairs["affinity"] = affinity.ravel().round(2)
    pairs["available"] = (rng.random(len(pairs)) > 0.03).astype(int)
    write_tables("reviewers", reviewers=reviewers, papers=papers, pairs=pairs)


def generate_flat_table(rng: np.random.Generator, post_count: int = 3_000) -> None:
    """Posts with an overconfident classifier's scores. Long posts, and those on politics, are more toxic."""
    forums = rng.choice(["cooking", "politics", "sport"], post_count, p=[0.45, 0.2, 0.35])
    lengths = rng.lognormal(0, 0.5, post_count).round(2)
    logits = -4.5 + 2 * (forums == "politics") + 0.8 * lengths + rng.normal(0, 2.5, post_count)
    scores = expit(1.3 * logits + rng.normal(0, 0.7, post_count)).round(4)
    ids = build_ids("post", post_count)
    posts = pd.DataFrame({"item": ids, "forum": forums, "length": lengths, "p_toxic": scores})
    labels = pd.DataFrame({"item": ids, "label": (rng.random(post_count) < expit(logits)).astype(int)})
    write_tables("flat-table", posts=posts, labels=labels)


def generate_leaderboard(rng: np.random.Generator, system_count: int = 24, question_count: int = 150) -> None:
    """Systems answer questions. Most questions are too easy or too hard to separate similar systems."""
    systems = pd.DataFrame({"user": build_ids("system", system_count)})
    questions = pd.DataFrame({"task": build_ids("q", question_count)})
    ability, difficulty = rng.normal(0, 1.2, system_count), rng.normal(0, 2, question_count)
    logits = rng.lognormal(0.5, 0.3, question_count) * np.subtract.outer(ability, difficulty)
    complete = pd.MultiIndex.from_product([systems.user, questions.task]).to_frame(index=False)
    complete["response"] = (rng.random(logits.shape) < expit(logits)).ravel().astype(int)
    write_tables("leaderboard", systems=systems, questions=questions, complete=complete)


if __name__ == "__main__":
    for seed, generate_example in enumerate(
        [
            generate_chart_study,
            generate_browsing_log,
            generate_film_ratings,
            generate_reviewer_assignment,
            generate_flat_table,
            generate_leaderboard,
        ]
    ):
        generate_example(np.random.default_rng(seed))
