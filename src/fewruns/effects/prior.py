"""The prior variance of each term of the mixed model."""

from dataclasses import asdict, dataclass

from fewruns.validation import validate_number

INTERCEPT_VARIANCE = 1e4
"""The diffuse prior variance of μ for standardised continuous responses, in the planner and the sampler."""


@dataclass(frozen=True, kw_only=True)
class Prior:
    """The variance that each term of the mixed model adds to a cell, relative to the noise variance.

    With user, task and pair covariates a, b and c, each centred and scaled to a mean squared norm of 1,
    a response is

        y_ut = μ + α_u + γ_t + a_uᵀβ_a + b_tᵀβ_b + b_tᵀs_u + a_uᵀr_t + a_uᵀW b_t + c_utᵀβ_c + ε_ut.

    Every coefficient is an independent zero-mean Gaussian, and μ has a diffuse prior. A variance of 0
    removes its term. `MixedModel` centres its hyperpriors on the defaults, and reports the fitted
    variances as `MixedModel.prior`.

    Parameters
    ----------
    user, task : float, default 0.4, 0.3
        The variances of the offsets α and γ.
    user_covariates, task_covariates : float, default 0.1, 0.3
        The variances of the shared coefficients β_a and β_b.
    user_slopes : float, default 0.3
        The variance of each user's slopes s on the task covariates.
    task_slopes : float, default 0.1
        The variance of each task's slopes r on the user covariates.
    products : float, default 0.05
        The variance of the coefficients W of user covariate × task covariate products.
    pair_covariates : float, default 100.0
        The variance of the shared coefficients β_c.
    noise : float, default 1.0
        The variance of ε, in squared response units. It scales expected errors and does not affect
        which plan is optimal.

    Raises
    ------
    InputError
        If a variance is negative or is not a finite number.

    Examples
    --------
    >>> import fewruns as fr
    >>> prior = fr.Prior(user=2, task_slopes=0)
    >>> prior.user, prior.task
    (2.0, 0.3)
    >>> criterion = fr.criteria.Prediction(prior=prior)
    """

    user: float = 0.4
    task: float = 0.3
    user_covariates: float = 0.1
    task_covariates: float = 0.3
    user_slopes: float = 0.3
    task_slopes: float = 0.1
    products: float = 0.05
    pair_covariates: float = 100.0
    noise: float = 1.0

    def __post_init__(self) -> None:
        for name, variance in asdict(self).items():
            object.__setattr__(self, name, validate_number(variance, name, minimum=0))
