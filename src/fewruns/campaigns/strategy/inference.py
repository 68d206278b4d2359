"""A campaign's estimates, and whether they are precise enough to stop."""

import pandas as pd

from fewruns.campaigns.state import CampaignState
from fewruns.campaigns.strategy.discrepancy import correct_draws
from fewruns.campaigns.strategy.fitting import Fit, build_model, build_planning_model
from fewruns.effects.posterior import Posterior
from fewruns.estimands import TopK
from fewruns.estimands.estimation import summarise_posterior
from fewruns.estimands.result import Estimates
from fewruns.estimands.sampling import ComponentDraws, sample_components

# The short fit has Monte Carlo error, so it only rules out the targets that it misses by these factors.
_SE_SLACK, _ERROR_PROBABILITY_SLACK = 1.15, 2.0


def sample_corrected_components(state: CampaignState, posterior: Posterior) -> ComponentDraws:
    """Sample the estimand's components, allowing for the error of the model."""
    draws = sample_components(state.functionals, posterior, state.settings.seed)
    return draws._replace(values=correct_draws(draws.values, state, posterior))


def compute_estimates(state: CampaignState, fit: Fit) -> Estimates:
    """Return the estimates of the campaign's estimand."""
    return _summarise_fit(state, build_model(state, fit).posterior)


def has_reached_target(state: CampaignState, fit: Fit) -> bool:
    """Return whether `compute_estimates` meets `max_se` and `confidence`, of which at least one is set."""
    table = _summarise_fit(state, build_planning_model(state, fit).posterior).table
    return _meets_target(state, table, _SE_SLACK, _ERROR_PROBABILITY_SLACK) and _meets_target(
        state, compute_estimates(state, fit).table
    )


def _summarise_fit(state: CampaignState, posterior: Posterior) -> Estimates:
    return summarise_posterior(
        state.functionals,
        state.study,
        posterior,
        sample_corrected_components(state, posterior),
        seed=state.settings.seed,
        details={
            "campaign": f"{int(state.ledger.is_charged.sum()):,} runs up to wave {state.ledger.wave_count}",
            "rules": ", ".join(dict.fromkeys(rule.name for rule in state.restrictions)) or "none",
        },
    )


def _meets_target(
    state: CampaignState, table: pd.DataFrame, se_slack: float = 1.0, probability_slack: float = 1.0
) -> bool:
    """Return whether every row meets the targets. A row that the data cannot inform does not."""
    settings, estimand = state.settings, state.functionals.estimand
    if not table["se"].notna().all():
        return False
    if settings.max_se is not None and table["se"].max() > se_slack * settings.max_se:
        return False
    if settings.confidence is None:
        return True
    assert isinstance(estimand, TopK)
    # By the union bound, the leading k rows are the wrong set with at most this probability.
    error_probability = (1 - table["top_k_probability"].iloc[: estimand.k]).sum()
    return bool(error_probability <= probability_slack * (1 - settings.confidence))
