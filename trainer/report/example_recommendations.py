"""A few users' recommendations with their explanations, as the exported model returns them."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from preprocessing.dataset.reader import Dataset
from preprocessing.dataset.training_data import TrainingData
from serving.retrieval.ranker import Ranker
from serving.saved_model.signatures import RecommenderModule
from trainer.report.sections import Section, Table

USER_COUNT = 4
ITEM_COUNT = 5
EXPLANATION_TEMPLATES = {
    "history": "interacted with {}",
    "friend": "friend {}",
    "friends": "popular with friends",
    "leader": "leader {}",
    "leaders": "popular with opinion leaders",
    "path": "{}",
    "topic": "topic: {}",
}
"""The text for each kind of explanation, given its subject."""
PATH_PATTERN = re.compile(r"(.*?) -\[(.*?)\]-> (.*) <-\[(.*?)\]- .*", re.DOTALL)
"""A path's subject: `history item -[relation]-> entity <-[relation]- recommended item`."""
INVERSE_PREFIX = "inverse of "


def build_example_section(module: RecommenderModule, dataset: Dataset, data: TrainingData, ranker: Ranker) -> Section:
    """Show the top items of `USER_COUNT` users, who are a fixed random sample of those that `ranker` knows."""
    user_ids = dataset.read_ids("user")
    item_ids = dataset.read_ids("item")
    titles = _read_titles(dataset, item_ids)
    score_column = "predicted rating" if ranker.scorer.rating_scale else "score"

    table: Table = []
    for user in np.random.default_rng(0).permutation(np.flatnonzero(ranker.is_known))[:USER_COUNT]:
        history = [item_ids[item] for item in data.positives[[user]].indices]
        user_cells = {"user": user_ids[user], "history": _format_history(history, titles)}
        for row in _build_recommendation_rows(module, user_ids[user], titles, score_column):
            table.append(user_cells | row)
            user_cells = {"user": "", "history": ""}
    note = "Responses of the exported model for a random sample of users."
    return Section("Example recommendations", [note], {"examples": table}, user_column="user")


def format_explanations(kinds: Sequence[str], subjects: Sequence[str], titles: Mapping[str, str]) -> str:
    """Describe the first explanation of each kind in one `explain` response.

    Args:
        kinds: The `kinds` output for one item.
        subjects: The `subjects` output for that item.
        titles: Item titles by item ID. An item without a title is shown by its ID.
    """
    descriptions = []
    for kind, template in EXPLANATION_TEMPLATES.items():
        if kind in kinds:
            subject = subjects[kinds.index(kind)]
            if kind == "history":
                subject = titles.get(subject, subject)
            elif kind == "path":
                subject = _format_path(subject, titles)
            descriptions.append(template.format(subject))
    return "; ".join(descriptions)


def _build_recommendation_rows(
    module: RecommenderModule, user_id: str, titles: Mapping[str, str], score_column: str
) -> Table:
    user = tf.constant([user_id])
    items = module.recommend_top_items(user)["item_ids"][0, :ITEM_COUNT]
    explanations = module.explain(tf.tile(user, [len(items)]), items)
    scores = module.rank(user, items[None])["scores"][0]
    return [
        {
            "recommended": titles.get(item_id, item_id),
            score_column: float(scores[rank]),
            "explanation": format_explanations(
                _decode_strings(explanations["kinds"][rank]), _decode_strings(explanations["subjects"][rank]), titles
            ),
        }
        for rank, item_id in enumerate(_decode_strings(items))
        if item_id  # Short results are padded with empty IDs.
    ]


def _read_titles(dataset: Dataset, item_ids: Sequence[str]) -> dict[str, str]:
    catalog = dataset.read_rows("items")
    if "title" not in catalog:
        return {}
    return {
        item_ids[item]: title.decode() for item, title in zip(catalog["item"], catalog["title"], strict=True) if title
    }


def _format_history(item_ids: Sequence[str], titles: Mapping[str, str]) -> str:
    text = ", ".join(titles.get(item_id, item_id) for item_id in item_ids[:ITEM_COUNT])
    return f"{text} and {len(item_ids) - ITEM_COUNT} more" if len(item_ids) > ITEM_COUNT else text


def _format_path(path: str, titles: Mapping[str, str]) -> str:
    """Turn `50 -[class:token_seq]-> class:token_seq=Action <-[class:token_seq]- 7` into `class: Action (like Up)`."""
    match = PATH_PATTERN.fullmatch(path)
    if not match:
        return path
    history_item, history_relation, entity, relation = match.groups()
    history_title = titles.get(history_item, history_item)
    # An attribute value is stored as `column=value`. Any other entity may be an item.
    entity_name = titles.get(entity, entity.removeprefix(f"{relation}="))
    if relation == history_relation:
        return f"{_format_relation(relation)}: {entity_name} (like {history_title})"
    return f"{_format_relation(relation)}: {entity_name} ({history_title}, {_format_relation(history_relation)})"


def _format_relation(relation: str) -> str:
    """Strip the namespace of a URI or a Freebase name and the type suffix of a RecBole column, and split words."""
    if relation.startswith(INVERSE_PREFIX):
        return INVERSE_PREFIX + _format_relation(relation.removeprefix(INVERSE_PREFIX))
    name = re.sub(r":(token|float)(_seq)?$", "", relation)
    if " " not in name:
        name = re.split(r"[/#.]", name)[-1]
    return name.replace("_", " ") or relation


def _decode_strings(tensor: tf.Tensor) -> list[str]:
    return [value.decode() for value in tensor.numpy()]
