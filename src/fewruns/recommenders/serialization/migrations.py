"""Migration of version 1 records, which named a module and a class, to tagged records."""

_VERSION_1_TAGS = {
    "fewruns.data.prior.Scaling": "covariate_scaling",
    "fewruns.recommenders.baselines.MostPopular": "most_popular",
    "fewruns.recommenders.baselines.Differences": "slope_one.scorer",
    "fewruns.recommenders.baselines.SlopeOne": "slope_one",
    "fewruns.recommenders.baselines.Neighbourhoods": "user_cf.scorer",
    "fewruns.recommenders.baselines.UserCF": "user_cf",
    "fewruns.recommenders.blend.Blend": "blend",
    "fewruns.recommenders.blend.Mixture": "blend.scorer",
    "fewruns.recommenders.catalogue.Catalogue": "id_index",
    "fewruns.recommenders.coding.Coding": "rating_transform",
    "fewruns.recommenders.ease.EASE": "ease",
    "fewruns.recommenders.ease.ItemWeights": "ease.scorer",
    "fewruns.recommenders.factors.Factors": "svdpp.scorer",
    "fewruns.recommenders.fit.Fit": "fit_result",
    "fewruns.recommenders.missing.NeighbourSample": "svdpp.neighbour_sample",
    "fewruns.recommenders.missing.RandomSample": "svdpp.random_sample",
    "fewruns.recommenders.missing.Weighted": "svdpp.weighted",
    "fewruns.recommenders.mixed.draws.Draws": "mixed.draws",
    "fewruns.recommenders.mixed.model.MixedModel": "mixed",
    "fewruns.recommenders.mixed.posterior.Posterior": "mixed.scorer",
    "fewruns.recommenders.mixed.posterior.Roster": "mixed.entity_features",
    "fewruns.recommenders.mixed.scales.Scale": "mixed.response_transform",
    "fewruns.recommenders.prime.completion.Completion": "prime.scorer",
    "fewruns.recommenders.prime.model.PRIME": "prime",
    "fewruns.recommenders.scoring.Offsets": "bias_scorer",
    "fewruns.recommenders.svdpp.SVDpp": "svdpp",
}
_VERSION_1_RENAMED_FIELDS = {
    "slope_one.scorer": {"trained": "training_user_count"},
    "user_cf.scorer": {"trained": "training_user_count"},
    "blend.scorer": {"parts": "scorers"},
    "id_index": {"closed": "is_fixed"},
    "rating_transform": {"codes": "values"},
    "ease.scorer": {"strengths": "interactions", "coding": "transform"},
    "svdpp.scorer": {"coding": "transform"},
    "fit_result": {"catalogue": "id_index"},
    "mixed.scorer": {"names": "column_names", "sweeps": "sweep_count"},
    "mixed.response_transform": {"side": "skew_sign"},
    "prime.scorer": {"names": "column_names", "linear": "linear_terms"},
}


def migrate_version_1_record(
    module: str, class_name: str, field_values: dict[str, object]
) -> tuple[str, dict[str, object]]:
    """Return the tag and the current fields of a version 1 record. Raise KeyError for an unknown class."""
    tag = _VERSION_1_TAGS[f"{module}.{class_name}"]
    new_names = _VERSION_1_RENAMED_FIELDS.get(tag, {})
    return tag, {new_names.get(name, name): value for name, value in field_values.items()}
