"""SVD++, which predicts ratings or, with a scheme for the missing cells, ranks items."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import numpy as np

from fewruns.data.study import Study
from fewruns.errors import FewrunsError, InputError
from fewruns.numerics import Floats
from fewruns.recommenders.base import Recommender
from fewruns.recommenders.models.svdpp.covariates import RatedSubset, add_covariates
from fewruns.recommenders.models.svdpp.factors import FactorScorer
from fewruns.recommenders.models.svdpp.schemes import Scheme, Weighted
from fewruns.recommenders.observations import Observations
from fewruns.recommenders.ranking import CandidateSet, rank_candidates
from fewruns.recommenders.scoring import BiasScorer, Scorer
from fewruns.recommenders.serialization import serializable
from fewruns.reports import Report
from fewruns.reports.charts import draw_convergence
from fewruns.validation import validate_count, validate_number

MAX_PARAMETERS = 500_000_000
"""The maximum (users + 2 × items) × factors, which takes 2 GB."""


class DivergenceError(FewrunsError):
    """Training produced non-finite factors, or a model that is worse than a baseline on the training data."""


class FactorModel[State: Scorer](Recommender[State]):
    """The settings, checks and report that the models on the SVD++ score share."""

    ignores_pair_covariates = True
    reads_events = True

    factors: int
    epochs: int
    penalty: float
    step: float
    seed: int

    def __post_init__(self) -> None:
        self.factors = validate_count(self.factors, "factors", 1, 2000)
        self.epochs = validate_count(self.epochs, "epochs", 1, 100_000)
        self.seed = validate_count(self.seed, "seed", 0)
        validate_number(self.penalty, "penalty", 0.001, 1000)
        validate_number(self.step, "step", 0.001, 1000)

    def report(self) -> Report:
        """Summarise the model.

        Returns
        -------
        Report
            The report of `Recommender`, with a chart of the training error by epoch.
        """
        report = super().report()
        if self._fit is None:
            return report
        traces = {"training": self._get_history()}
        chart = partial(draw_convergence, traces=traces, xlabel="epoch", ylabel="RMSE (transformed units)")
        return replace(report, charts={**report.charts, "Convergence": chart})

    @abstractmethod
    def _get_history(self) -> Floats:
        """Return the training error in each epoch."""

    def _check_parameter_count(self, user_count: int, item_count: int) -> None:
        if (user_count + 2 * item_count) * self.factors > MAX_PARAMETERS:
            raise InputError(
                f"factors={self.factors} for {user_count:,} users and {item_count:,} items exceeds the limit "
                f"of {MAX_PARAMETERS:,} parameters.",
                "Reduce factors, or remove the users and items with the fewest ratings.",
            )

    def _check_convergence(self, scorer: Scorer, latent: FactorScorer, observed: Observations) -> None:
        is_finite = np.isfinite(latent.user).all() and np.isfinite(latent.item).all()
        if reason := _diagnose_divergence(scorer, observed) if is_finite else "its factors are not finite":
            raise DivergenceError(
                f"{self.label} failed to train: {reason}.", "Use settings closer to the defaults."
            )


@serializable("svdpp")
@dataclass(repr=False, eq=False)
class SVDpp(FactorModel[FactorScorer]):
    """SVD++: r̂_ui = μ + b_u + b_i + q_iᵀ(p_u + |N(u)|^-½ Σ_{j ∈ N(u)} y_j), where u rated the items N(u).

    With a study, the user and task covariates predict the factors and biases, so users and items with no
    ratings get scores of their own. Covariates that are unrelated to the ratings are shrunk to no effect.

    Parameters
    ----------
    factors : int, default 50
        The length of p, q and y, from 1 to 2000.
    epochs : int, default 25
        The number of passes over the ratings. `Weighted` stops earlier if it converges.
    missing : Weighted, RandomSample or NeighbourSample, optional
        A scheme from `fewruns.missing`, which makes the output a ranking score instead of a rating.
        Implicit feedback requires one, and defaults to `Weighted()`.
    penalty : float, default 1.0
        A multiplier, from 0.001 to 1000, of the ridge penalty derived from the data's shape and noise.
    step : float, default 1.0
        A multiplier, from 0.001 to 1000, of the step size. ``Weighted(rule="all")`` has no step.
    seed : int, default 0
        The seed of the initial factors and the sampling order.

    Examples
    --------
    >>> import fewruns as fr
    >>> ratings = fr.generate_ratings(users=50, items=30, count=600)
    >>> model = fr.SVDpp(factors=8, missing=fr.missing.Weighted()).fit(ratings)
    >>> model.recommend(3, users=[0])["rank"].tolist()
    [1, 2, 3]
    """

    factors: int = 50
    epochs: int = 25
    missing: Scheme | None = None
    _: KW_ONLY
    penalty: float = 1.0
    step: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.missing, Scheme | None):
            raise InputError(
                f"missing={self.missing!r} is not a scheme.",
                "Pass fewruns.missing.Weighted(), RandomSample() or NeighbourSample(), "
                "or None to ignore the missing cells.",
            )

    def learn(self, observed: Observations, study: Study | None = None) -> FactorScorer:
        self._check_parameter_count(*observed.shape)
        if study is None:
            return self._fit_factors(observed)
        rated = RatedSubset.from_observations(observed)
        return add_covariates(self._fit_factors(rated.observed), rated, study)

    def _fit_factors(self, observed: Observations) -> FactorScorer:
        scheme = self.missing or (Weighted() if observed.is_implicit else None)
        # The trainers import Numba, which a loaded model does not need.
        if isinstance(scheme, Weighted) and scheme.rule == "all":
            if self.step != 1:
                raise InputError(
                    f"step={self.step} has no effect: Weighted() is fitted by alternating least squares.",
                    "Remove step.",
                )
            from fewruns.recommenders.models.svdpp.als import fit_als

            scorer = fit_als(observed, scheme, self.factors, self.epochs, self.penalty, self.seed)
        else:
            from fewruns.recommenders.models.svdpp.sgd import fit_sgd

            scorer = fit_sgd(observed, scheme, self.factors, self.epochs, self.penalty, self.step, self.seed)
        self._check_convergence(scorer, scorer, observed)
        return scorer

    def _get_history(self) -> Floats:
        return self.state.history


def _diagnose_divergence(scorer: Scorer, observed: Observations) -> str | None:
    """Return why the fit is unusable, or None. It is compared with a baseline on a training sample."""
    if scorer.is_ranking_only:
        users = np.unique(observed.users[:: max(1, len(observed) // 200)])
        sample = observed[np.isin(observed.users, users)]
        hit_count = _count_top_hits(scorer, sample)
        baseline_hit_count = _count_top_hits(BiasScorer.from_popularity(observed), sample)
        if hit_count + 2 * np.sqrt(baseline_hit_count) < baseline_hit_count / 2:
            return (
                f"it ranks rated items first {hit_count / baseline_hit_count:.0%} as often as popularity does"
            )
        return None
    sample = observed[np.arange(0, len(observed), max(1, len(observed) // 10_000))]
    error, baseline_error = (
        np.linalg.norm(predictor.predict_cells(sample.users, sample.items) - sample.values)
        for predictor in (scorer, BiasScorer.from_responses(observed))
    )
    if error > 1.1 * baseline_error + 0.05 * np.sqrt(len(sample)) * sample.values.std():
        return "its training error exceeds that of user and item biases alone"
    return None


def _count_top_hits(scorer: Scorer, observed: Observations) -> int:
    """Return the number of rated items in the users' top-5 lists."""
    users = np.unique(observed.users)
    lists = rank_candidates(scorer.rows, users, 5, CandidateSet.from_item_count(observed.shape[1]))
    return int(observed.to_mask()[users[lists.rows], lists.items].sum())
