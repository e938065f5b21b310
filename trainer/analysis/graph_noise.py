"""Robustness to noise: test accuracy with random triples added to the knowledge graph, and with no graph."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

import numpy as np

from configs.models import ModelSettings
from preprocessing.columns import concatenate_rows, count_rows, encode_pairs, select_rows
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.knowledge_graph import KNOWLEDGE_TABLES, KnowledgeGraph
from serving.scoring.scorer import Scorer
from trainer.evaluation.evaluator import EvaluationResult, Evaluator
from trainer.evaluation.metrics import Metrics
from trainer.evaluation.ranking import evaluate_ranker
from trainer.evaluation.tasks import CUTOFF
from trainer.layers.sampling import sample_excluding
from trainer.models import get_model_class

logger = logging.getLogger(__name__)

NOISE_FRACTION = 0.1
"""The number of random triples, relative to the number of given ones."""


@dataclasses.dataclass(frozen=True)
class GraphNoiseResult:
    """The test metrics for each variant of the knowledge graph."""

    original: Metrics
    noisy: Metrics
    without_graph: Metrics


def analyze_graph_noise(
    members: Sequence[ModelSettings],
    test: Evaluator,
    test_result: EvaluationResult,
    retrain: Callable[[str, TrainingData], Scorer],
    seed: int,
) -> GraphNoiseResult | None:
    """Retrain with a noisy graph and with none.

    Args:
        members: The settings of the selected models.
        test: The evaluator of the test split.
        test_result: The result with the original graph.
        retrain: Trains the selected model on the given data, under the given stage name.
        seed: Seeds the random triples.

    Returns:
        None if no member reads a knowledge graph, or if there is no test user.
    """
    data = test.training_data
    graph_tables = data.tables & set(KNOWLEDGE_TABLES)
    reads_graph = any(graph_tables & get_model_class(settings.name).get_tables(settings) for settings in members)
    if not (reads_graph and len(test.users)):
        logger.info("Skipping evaluation.graph_noise: it needs test users and a model that reads a knowledge graph.")
        return None

    def evaluate_variant(stage: str, variant: TrainingData) -> Metrics:
        ranker = test.build_ranker(retrain(stage, variant))
        return evaluate_ranker(ranker, test.targets, test.users, [CUTOFF], exact_ranks=False)

    empty_tables = {name: select_rows(data.read_edges(name), slice(0)) for name in KNOWLEDGE_TABLES}
    return GraphNoiseResult(
        original=test_result.metrics["model"],
        noisy=evaluate_variant("noisy-graph", add_random_triples(data, seed)),
        without_graph=evaluate_variant("no-graph", data.replace_tables(**empty_tables)),
    )


def add_random_triples(data: TrainingData, seed: int) -> TrainingData:
    """Add uniformly sampled (item, relation, entity) triples whose item and entity are not yet linked."""
    rng = np.random.default_rng(seed)
    attributes = data.read_edges("attributes")
    graph = KnowledgeGraph.from_data(data, 1)
    triple_count = round(NOISE_FRACTION * (count_rows(attributes) + count_rows(data.read_edges("triples"))))

    entity_by_node = np.zeros(graph.num_nodes + 1, np.int32)
    entity_by_node[graph.entity_nodes] = np.arange(len(graph.entity_nodes))
    linked_pairs = np.sort(np.append(encode_pairs(graph.heads, entity_by_node[graph.tails]), -1))

    items = rng.integers(data.num_items, size=triple_count, dtype=np.int32)
    entities = sample_excluding(lambda size: rng.integers(data.counts["entity"], size=size), items, linked_pairs)
    relations = rng.integers(data.counts["relation"], size=triple_count, dtype=np.int32)
    noise = {"item": items, "value": entities, "relation": relations}
    return data.replace_tables(attributes=concatenate_rows([attributes, noise]))
