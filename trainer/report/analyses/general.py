"""The sections of the analyses that apply to many models. Table and column names are keys in `metrics.json`."""

from collections.abc import Sequence

import pyarrow as pa

from trainer.analysis.graph_noise import NOISE_FRACTION, GraphNoiseResult
from trainer.analysis.review_gain import ReviewGainResult
from trainer.analysis.sparsity import RARE_ENTITY_FRACTION, GroupRecall, SparsityResult
from trainer.evaluation.tasks import CUTOFF
from trainer.report.sections import Plot, Section, Table


def build_sparsity_sections(result: SparsityResult) -> list[Section]:
    """Show recall by item popularity, by user activity and, with a knowledge graph, by entity frequency."""
    item_table = _build_group_table(result.item_groups, "training rows", "items")
    model_names = list(result.item_groups[0].recalls)
    sections = [
        Section(
            "Recall by item popularity",
            [f"Five equal groups of items, least popular first. Each model's values sum to its test Recall@{CUTOFF}."],
            {"item_sparsity": item_table},
            [Plot.from_table(item_table, "training rows", f"contribution to recall@{CUTOFF}", model_names, "bars")],
        ),
        Section(
            "Recall by user activity",
            [f"Test Recall@{CUTOFF} of the users whose number of training rows is under each limit."],
            {"cold_users": _build_group_table(result.user_groups, "training rows", "users")},
        ),
    ]
    if result.entity_groups:
        note = (
            f"Test Recall@{CUTOFF} on the items that are linked to the rarest {RARE_ENTITY_FRACTION:.0%} of the "
            "entities, ties included, and on the other items. The full catalog is ranked in both cases."
        )
        entity_table = _build_group_table(result.entity_groups, "items", "count")
        sections.append(Section("Long-tail entities", [note], {"long_tail_entities": entity_table}))
    return sections


def build_graph_noise_sections(result: GraphNoiseResult) -> list[Section]:
    """Show the test metrics for each variant of the knowledge graph."""
    variants = {
        "as given": result.original,
        f"with {NOISE_FRACTION:.0%} random triples": result.noisy,
        "none": result.without_graph,
    }
    recall_key = f"recall@{CUTOFF}"
    ndcg_key = f"ndcg@{CUTOFF}"
    original_recall = result.original[recall_key]
    table = [
        {
            "graph": label,
            recall_key: metrics[recall_key],
            ndcg_key: metrics[ndcg_key],
            "change in recall, %": 100 * (metrics[recall_key] / original_recall - 1) if original_recall else None,
        }
        for label, metrics in variants.items()
    ]
    note = "Noise does not affect a model that ignores its graph either, so compare with the row that has no graph."
    return [Section("Noise in the knowledge graph", [note], {"graph_noise": table})]


def build_review_gain_sections(result: ReviewGainResult) -> list[Section]:
    """Show the reduction in MSE by review count."""
    count_column = f"{result.grouped_by}'s reviews"
    table = [
        {
            count_column: _format_range(group.min_reviews, group.max_reviews),
            "ratings": group.rating_count,
            result.model_name: group.model_mse,
            result.baseline_name: group.baseline_mse,
            "gain": group.gain,
            "its standard error": group.gain_standard_error,
        }
        for group in result.groups
    ]
    note = f"Test MSE against {result.baseline_name}, which reads no text and was tuned on the same validation split."
    plot = Plot.from_table(table, count_column, "gain in MSE", ["gain"], "bars")
    files = {"review_gain": pa.Table.from_pylist(table)}
    return [Section("Gain from reviews", [note], {"review_gain": table}, [plot], files)]


def _build_group_table(groups: Sequence[GroupRecall], label_column: str, size_column: str) -> Table:
    return [{label_column: group.label, size_column: group.size, **group.recalls} for group in groups]


def _format_range(low: int, high: int) -> str:
    return f"{low}-{high}" if high > low else str(low)
