"""Corrects the draws of an estimand for the error of the model itself; see docs/formulations/campaigns.md.

Targeted runs avoid the cells that the model finds uninformative, so they cannot reveal an error in its
predictions of those cells. The reference runs, which are planned without the responses, can.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import softmax

from fewruns.campaigns.ledger import UNPLANNED_WAVE, Ledger
from fewruns.campaigns.state import CampaignState
from fewruns.effects.posterior import Posterior
from fewruns.numerics import Floats, Ints, split_indices

REFERENCE_ANNOTATION = "is_reference"
"""The annotation that is 1 for a run that was planned without the responses."""

# The prior SDs of a component's bias, in standard errors: a constant, and a slope on its extrapolation.
_SHARED_SDS, _INDIVIDUAL_SDS = np.array([0.2, 0.3]), np.array([0.5, 0.2])
# A scale mixture gives the shared bias heavy tails, so that strong evidence overrules the prior.
_SCALES, _SCALE_PROBABILITIES = np.array([0.5, 1.0, 2.5, 7.0]), np.array([0.4, 0.42, 0.14, 0.04])
_MAX_EXTRAPOLATION = 3.0
_MIN_EARLIER_USER_COUNT = 3
_MAX_LEVERAGE = 0.6
_PROBE_TASK_COUNT = 64
_CHUNK_ENTRY_COUNT = 1_000_000


class Bias(NamedTuple):
    """The posterior mean and covariance of the coefficients of the shared bias."""

    mean: Floats
    covariance: Floats


def correct_draws(values: Floats, state: CampaignState, posterior: Posterior) -> Floats:
    """Return the draws `values`, shaped (draws, components), with the discrepancy added."""
    functionals, ledger = state.functionals, state.ledger
    rng = np.random.default_rng(state.settings.seed)
    is_unmeasured = np.ones(state.study.cell_count)
    is_unmeasured[ledger.cells[ledger.has_response]] = 0
    magnitudes = abs(functionals.weights)
    unmeasured_weights = magnitudes @ is_unmeasured
    cell_extrapolations = compute_extrapolations(ledger, posterior, rng).repeat(state.study.shape[1])
    extrapolations = _divide(magnitudes @ (is_unmeasured * cell_extrapolations), unmeasured_weights)
    # The model fills in only the unmeasured share of a component, so only that share can be biased.
    features = np.column_stack([np.ones(len(extrapolations)), extrapolations])
    features *= np.sqrt(_divide(unmeasured_weights, magnitudes.sum(axis=1)))[:, None]

    deviations = values - values.mean(axis=0)
    design = features * deviations.std(axis=0)[:, None]
    # The other components overlap the groups, so their residuals are not further evidence.
    design[functionals.group_count :] = 0
    bias = compute_shared_bias(design, *_estimate_imputation_errors(state, posterior, unmeasured_weights))
    noise = rng.multivariate_normal(np.zeros(2), bias.covariance, len(values))
    # Scaling the deviations keeps their correlations, so what cancels in a contrast still does.
    inflation = np.sqrt(1 + features**2 @ _INDIVIDUAL_SDS**2)
    corrected: Floats = values + (inflation - 1) * deviations
    return corrected + (bias.mean + noise - noise.mean(axis=0)) @ design.T


def compute_shared_bias(design: Floats, errors: Floats, precisions: Floats) -> Bias:
    """Regress `errors`, which have the given `precisions`, on `design` under the scale mixture prior."""
    score, information = design.T @ (precisions * errors), design.T @ (precisions[:, None] * design)
    prior_variances = np.outer(_SCALES, _SHARED_SDS) ** 2
    covariances = np.linalg.inv(information + np.eye(2) / prior_variances[:, None])
    means = covariances @ score
    log_evidence = (
        means @ score + np.linalg.slogdet(covariances).logabsdet - np.log(prior_variances).sum(axis=1)
    )
    probabilities = softmax(np.log(_SCALE_PROBABILITIES) + log_evidence / 2)
    mean = probabilities @ means
    spreads = (means - mean)[:, :, None] * (means - mean)[:, None]
    return Bias(mean, np.tensordot(probabilities, covariances + spreads, 1))


def compute_extrapolations(ledger: Ledger, posterior: Posterior, rng: np.random.Generator) -> Floats:
    """Return each user's predicted score in SDs from the mean of the users who responded in earlier waves.

    It is scaled down by the root of those users' share of the responses, and is 0 for the first users.
    """
    user_count, task_count = posterior.shape
    users, waves = ledger.cells[ledger.has_response] // task_count, ledger.waves[ledger.has_response]
    first_waves = np.full(user_count, np.inf)
    np.minimum.at(first_waves, users, np.where(waves == UNPLANNED_WAVE, ledger.wave_count, waves))
    extrapolations, cohorts = np.zeros(user_count), np.unique(first_waves)
    if len(cohorts) == 1:
        return extrapolations
    tasks = rng.permutation(task_count)[:_PROBE_TASK_COUNT]
    chunks = split_indices(user_count, _CHUNK_ENTRY_COUNT // (len(posterior.chain_indices) * len(tasks)) + 1)
    scores = np.concatenate(
        [posterior.compute_grid(chunk, tasks).means.mean(axis=(0, 2)) for chunk in chunks]
    )
    response_shares = np.bincount(users, minlength=user_count) / len(users)
    for wave in cohorts[1:]:
        is_earlier, is_new = first_waves < wave, first_waves == wave
        if is_earlier.sum() >= _MIN_EARLIER_USER_COUNT:
            distances = _divide(scores[is_new] - scores[is_earlier].mean(), scores[is_earlier].std())
            distances = distances.clip(-_MAX_EXTRAPOLATION, _MAX_EXTRAPOLATION)
            extrapolations[is_new] = distances * np.sqrt(response_shares[is_earlier].sum())
    return extrapolations


def compute_held_out_residuals(posterior: Posterior, cells: Ints, responses: Floats) -> tuple[Floats, Floats]:
    """Return the leave-one-out residuals of fitted `responses`, and their variances.

    Dividing by 1 − leverage is exact for a Gaussian model with known variances.
    """
    residuals, variances = np.empty((2, len(cells)))
    for chunk in split_indices(len(cells), _CHUNK_ENTRY_COUNT // len(posterior.chain_indices) + 1):
        draws = posterior.compute_cells(*np.divmod(cells[chunk], posterior.shape[1]))
        noise_variances = draws.variances.mean(axis=0, dtype=float)
        leverages = _divide(draws.means.var(axis=0, dtype=float), noise_variances).clip(max=_MAX_LEVERAGE)
        residuals[chunk] = (responses[chunk] - draws.means.mean(axis=0, dtype=float)) / (1 - leverages)
        variances[chunk] = noise_variances / (1 - leverages)
    return residuals, variances


def _estimate_imputation_errors(
    state: CampaignState, posterior: Posterior, unmeasured_weights: Floats
) -> tuple[Floats, Floats]:
    """Return the reference runs' estimate of each component's Σ weight × (response − prediction).

    The sum is over the unmeasured cells. The second array is the estimates' precisions, 0 without such runs.
    """
    ledger = state.ledger
    is_reference = ledger.has_response & (ledger.get_annotation(REFERENCE_ANNOTATION) == 1)
    cells = ledger.cells[is_reference]
    residuals, variances = compute_held_out_residuals(posterior, cells, ledger.values[is_reference])
    variances *= max(1.0, float(_divide(residuals @ residuals, variances.sum())))
    weights = sp.csr_array(state.functionals.weights[:, cells])
    expansions = _divide(unmeasured_weights, abs(weights).sum(axis=1))
    return expansions * (weights @ residuals), _divide(1.0, expansions**2 * (weights.power(2) @ variances))


def _divide(numerators: Floats | float, denominators: Floats | float) -> Floats:
    """Return the quotients, with 0 where the denominator is 0."""
    quotients: Floats = numerators / np.where(np.greater(denominators, 0), denominators, np.inf)
    return quotients
