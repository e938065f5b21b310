"""The model registry. A built-in model is imported on first use."""

import pkgutil

from trainer.models.base.model import Model

MODELS: dict[str, str | type[Model]] = {
    "popularity": "collaborative.popularity:Popularity",
    "item_filter": "collaborative.item_filter:ItemFilter",
    "ease": "collaborative.ease:Ease",
    "ials": "collaborative.ials:Ials",
    "bpr": "collaborative.bpr:Bpr",
    "lightgcn": "collaborative.lightgcn:LightGcn",
    "sgl": "collaborative.sgl:Sgl",
    "kgcl": "knowledge.kgcl:Kgcl",
    "kgat": "knowledge.kgat:Kgat",
    "kgin": "knowledge.kgin:Kgin",
    "cke": "knowledge.cke:Cke",
    "ripplenet": "knowledge.ripplenet:RippleNet",
    "dkn": "knowledge.dkn:Dkn",
    "nerm": "network_embedding.nerm:Nerm",
    "cdne": "network_embedding.cdne:Cdne",
    "gorec": "social.gorec:GoRec",
    "spf": "social.spf:Spf",
    "sf": "social.spf:Sf",
    "pf": "social.spf:Pf",
    "pmf": "trust.pmf:Pmf",
    "sorec": "trust.sorec:SoRec",
    "rste": "trust.rste:Rste",
    "socialmf": "trust.socialmf:SocialMf",
    "trustmf": "trust.trustmf:TrustMf",
    "trustsvd": "trust.trustsvd:TrustSvd",
    "offset": "reviews.offset:Offset",
    "biases": "reviews.biases:Biases",
    "latent_factor": "reviews.latent_factor:LatentFactor",
    "lda_factors": "reviews.lda_factors:LdaFactors",
    "hft": "reviews.hft:Hft",
    "review_encoder": "reviews.review_encoder:ReviewEncoder",
}
"""Each model's class or, for a built-in model, its import path relative to this package."""

_ensemble_candidates: list[str] = []


def get_model_class(name: str) -> type[Model]:
    """Return the class of the model that `model.name` selects."""
    entry = MODELS[name]
    return pkgutil.resolve_name(f"{__name__}.{entry}") if isinstance(entry, str) else entry


def register_model[M: Model](model_class: type[M], *, ensemble_candidate: bool = False) -> type[M]:
    """Add a model from outside the package, and return its class, so that this works as a decorator.

    Args:
        model_class: The model. It is registered under the default `name` of its `settings_class`.
        ensemble_candidate: Whether ensembles also try the model, if the data has its required tables.

    Raises:
        ValueError: The settings class has no default `name`, or another model has that name.
    """
    settings_class = getattr(model_class, "settings_class", None)
    if settings_class is None or settings_class.model_fields["name"].is_required():
        raise ValueError(f"{model_class.__name__}.settings_class must be a `ModelSettings` with a default `name`.")
    name = settings_class.model_fields["name"].default
    if name in MODELS and get_model_class(name) is not model_class:
        raise ValueError(
            f"Cannot register {model_class.__name__} as '{name}', which is {get_model_class(name).__name__}. "
            "Give it a settings class with another default `name`."
        )
    MODELS[name] = model_class
    if ensemble_candidate and name not in _ensemble_candidates:
        _ensemble_candidates.append(name)
    return model_class


def unregister_model(name: str) -> None:
    """Undo `register_model`."""
    del MODELS[name]
    if name in _ensemble_candidates:
        _ensemble_candidates.remove(name)


def list_ensemble_candidates() -> list[str]:
    """List the names of the models that were registered with `ensemble_candidate=True`, in that order."""
    return list(_ensemble_candidates)
