import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewruns.labelling.sampling.cube import draw_cube_sample


def generate_probabilities(rng, item_count):
    return np.clip(rng.beta(0.6, 1.2, item_count) * 1.3 - 0.05, 0, 1)


@pytest.mark.parametrize(("item_count", "has_costs"), [(3, False), (12, True), (600, False)])
def test_cube_inclusion_rates_match_probabilities(item_count, has_costs):
    rng, draw_count = np.random.default_rng(1), 4000
    pi, variables = generate_probabilities(rng, item_count), rng.standard_cauchy((item_count, 3))
    costs = rng.lognormal(0, has_costs, item_count)
    rates = np.mean([draw_cube_sample(pi, costs, variables, rng) for _ in range(draw_count)], axis=0)
    assert (np.abs(rates - pi) <= 4.5 * np.sqrt(pi * (1 - pi) / draw_count)).all()


@given(st.integers(0, 10_000), st.integers(1, 900), st.integers(0, 10), st.sampled_from([0, 1, 3]))
def test_cube_sample_cost_deviates_by_less_than_one_item(seed, item_count, variable_count, cost_sigma):
    rng = np.random.default_rng(seed)
    pi, costs = (
        generate_probabilities(rng, item_count).round(seed % 4 + 1),
        rng.lognormal(0, cost_sigma, item_count),
    )
    # Real covariates produce duplicate, zero and nearly collinear columns.
    variables = rng.poisson(0.3, (item_count, 2)) @ rng.integers(-1, 2, (2, variable_count))
    is_drawn = draw_cube_sample(pi, costs, variables + (seed % 2) * rng.normal(0, 1e-7, variables.shape), rng)
    assert abs(costs @ (is_drawn - pi)) <= costs[pi % 1 > 0].max(initial=0) * (1 - 1e-6) + 1e-9


def test_cube_variance_is_below_independent_sampling_variance():
    rng = np.random.default_rng(0)
    pi, variables = rng.uniform(0.1, 0.5, 3000), rng.normal(size=(3000, 4))
    errors = [(draw_cube_sample(pi, np.ones(3000), variables, rng) / pi - 1) @ variables for _ in range(30)]
    assert (np.var(errors, axis=0) < 0.02 * ((1 / pi - 1) @ variables**2)).all()
