"""Builds a model in the graph mode and with the compute policy that the `train` settings select."""

from typing import Any

from configs.job import TrainConfig
from configs.models import ModelSettings
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import FeatureCache
from preprocessing.features.subgraphs import sample_subgraphs
from trainer.models import get_model_class
from trainer.models.base.model import GradientModel, Model
from trainer.training.memory_estimate import choose_compute_policy, choose_subgraph_size, resolve_graph_mode


def build_model(settings: ModelSettings, data: TrainingData, train: TrainConfig, feature_cache: FeatureCache) -> Model:
    """Prepare a model's inputs and construct it, with initial weights from `train.seed`."""
    model_class = get_model_class(settings.name)
    arguments = prepare_model_inputs(settings, data, train, feature_cache)
    if issubclass(model_class, GradientModel):
        arguments["policy"] = choose_compute_policy(train)
    return model_class(settings, data, train.seed, **arguments)


def prepare_model_inputs(
    settings: ModelSettings, data: TrainingData, train: TrainConfig, feature_cache: FeatureCache
) -> dict[str, Any]:
    """Return the constructor arguments `features` and, in sampled mode, `subgraphs`. A cache miss runs Beam."""
    if train.graph == "auto":
        train = resolve_graph_mode(settings, data, train)
    inputs = {"features": get_model_class(settings.name).prepare_features(settings, data, feature_cache, train.seed)}
    if train.graph == "sampled" and settings.supports_subgraphs:
        inputs["subgraphs"] = sample_subgraphs(data, choose_subgraph_size(data, train), feature_cache)
    return inputs
