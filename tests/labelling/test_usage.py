import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fewruns as fr


def build_influence_frame(usage):
    return pd.DataFrame(usage.regression.item_influence, usage.items, usage.terms).sort_index()


def test_item_influence_matches_pseudoinverse(case, usage):
    np.testing.assert_allclose(usage.regression.item_influence.T, case.influence, atol=1e-14)


def test_usage_all_count_formats_are_equivalent(case, tmp_path):
    long_counts, users = case.build_tables()
    expected = fr.Usage(long_counts, users)
    wide = long_counts.pivot(index="user", columns="item", values="count")
    wide.to_csv(tmp_path / "wide.csv")
    halves = long_counts.assign(count=long_counts["count"] / 2)
    sources = [
        long_counts.sample(frac=1, random_state=0),
        pd.concat([halves, halves]),
        long_counts.loc[long_counts.index.repeat(long_counts["count"]), ["user", "item"]],
        wide,
        wide.reset_index(),
        wide.fillna(0).astype(pd.SparseDtype(float, 0)),
        tmp_path / "wide.csv",
    ]
    for source in sources:
        usage = fr.Usage(source, users.iloc[::-1])
        assert usage.fingerprint == expected.fingerprint
        assert list(usage.users) == list(users["user"][::-1])
        pd.testing.assert_frame_equal(build_influence_frame(usage), build_influence_frame(expected))
    assert list(expected.terms) == ["Intercept", "age", "club[T.member]"]
    np.testing.assert_allclose(build_influence_frame(expected).loc["i7"], case.influence[:, 7])


def test_from_matrix_does_not_modify_sparse_input(case):
    matrix = sparse.csr_matrix(case.counts)
    matrix.data[0] = 0
    original = matrix.copy()
    usage = fr.Usage.from_matrix(matrix, case.design)
    assert usage.counts.nnz == matrix.nnz - 1
    np.testing.assert_array_equal(matrix.data, original.data)


def test_from_matrix_aligns_design_frame_by_id(case):
    shuffled = pd.DataFrame(case.design).sample(frac=1, random_state=0)
    for counts in (case.counts, pd.DataFrame(case.counts)):
        usage = fr.Usage.from_matrix(counts, shuffled)
        np.testing.assert_allclose(usage.regression.item_influence.T, case.influence, atol=1e-14)


def test_usage_merges_ids_that_differ_only_in_type():
    counts = pd.DataFrame({"user": [7, "7", 8], "item": ["a", "b", "a"]})
    usage = fr.Usage(counts, pd.DataFrame({"user": ["8", "7"]}))
    np.testing.assert_array_equal(usage.counts.toarray(), [[1, 0], [1, 1]])


def test_usage_drops_and_reports_users_without_counts(case):
    long_counts, users = case.build_tables()
    inactive_users = pd.DataFrame(
        {"user": ["unlisted", "empty"], "age": [900.0, 5.0], "club": ["other", "guest"]}
    )
    zero_counts = pd.DataFrame({"user": ["empty"], "item": ["i0"], "count": [0]})
    usage = fr.Usage(pd.concat([zero_counts, long_counts]), pd.concat([inactive_users, users]))
    assert list(usage.dropped_users) == ["unlisted", "empty"]
    assert "no usage: 2" in repr(usage)
    pd.testing.assert_frame_equal(
        build_influence_frame(usage), build_influence_frame(fr.Usage(long_counts, users))
    )


def test_usage_collinear_terms_raise_unless_ridge_is_set(case):
    long_counts, users = case.build_tables()
    users["months"] = 12 * users["age"]
    with pytest.raises(fr.InputError, match=r'identifiable: "age", "months"\.'):
        fr.Usage(long_counts, users)
    design = np.c_[case.design, 12 * case.design[:, 1]]
    expected = np.linalg.solve(design.T @ design + 0.5 * np.eye(4), design.T @ case.shares)
    usage = fr.Usage.from_matrix(case.counts, design, ridge=0.5)
    np.testing.assert_allclose(usage.regression.item_influence.T, expected, atol=1e-10)


@pytest.mark.parametrize(
    ("corrupt_tables", "message"),
    [
        (lambda c, u: (c.assign(count=c["count"].mask(c.index == 3, -2)), u), r'row 3: user "u0" .* -2'),
        (lambda c, u: (c, u.replace("u5", "U5")), r'"u5" .* missing from users. Did you mean "U5"'),
        (lambda c, u: (c, pd.concat([u, u[:1]])), r'"u0" is repeated'),
        (lambda c, u: (c.assign(count=0), u), "no usage"),
        (lambda c, u: (-np.eye(2), None), "user 0 has a count of -1 for item 0"),
        (lambda c, u: (np.ones(3), None), "matrix of numbers"),
    ],
)
def test_usage_invalid_input_raises_with_location(case, corrupt_tables, message):
    with pytest.raises(fr.InputError, match=message):
        fr.Usage(*corrupt_tables(*case.build_tables()))


def test_usage_too_many_terms_raises():
    with pytest.raises(fr.InputError, match="1,001 terms"):
        fr.Usage.from_matrix(np.eye(3), np.ones((3, 1001)))


def test_usage_non_numeric_feature_value_adds_note(case):
    long_counts, users = case.build_tables()
    items = pd.DataFrame({"item": [f"i{k}" for k in range(100)], "year": [*map(str, range(99)), "unknown"]})
    usage = fr.Usage(long_counts, users, items=items)
    assert usage.features.columns.empty
    assert 'year is "unknown"' in repr(usage)
    assert "no row in items: 20" in repr(usage)
