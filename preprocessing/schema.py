"""The fields of each encoded table, and the TF-GNN schema of the graph that they form."""

import dataclasses
from collections.abc import Iterable

import tensorflow as tf
import tensorflow_gnn as tfgnn

NODE_SETS = ("user", "item", "entity", "tag")
ROW_TABLES = ("interactions", "reviews", "items", "titles", "descriptions", "images", "leaders")
"""The tables that are stored as blocks of rows. Every table for which `is_edge_set` holds is stored as an edge set."""


@dataclasses.dataclass(frozen=True)
class TableSchema:
    """The ID fields of a table, and how they relate to the vocabularies."""

    ids: dict[str, str]
    """The vocabulary of each ID field. The first two are an edge's endpoints, and the rest are its features."""
    vocabulary_fields: tuple[str, ...] = ()
    """The fields whose IDs extend their vocabulary. A row with an unknown ID in any other field is dropped."""
    join_fields: tuple[str, ...] = ()
    """A row counts as joined if the ID in any of these fields is reachable from the interactions."""
    optional_fields: tuple[str, ...] = ()
    """The fields that may be empty, which is encoded as -1."""
    is_keyed_by_pair: bool = False
    """Whether a row describes a (user, item) pair, and is therefore held out together with their interaction."""
    lists: dict[str, str] = dataclasses.field(default_factory=dict)
    """The vocabulary of each field that contains a list of IDs."""

    @property
    def kinds(self) -> dict[str, str]:
        """The vocabulary of every ID and list field."""
        return self.ids | self.lists

    @property
    def is_edge_set(self) -> bool:
        return len(self.ids) > 1 and not self.lists

    @property
    def endpoints(self) -> list[str]:
        return list(self.ids)[:2]

    @property
    def features(self) -> list[str]:
        return list(self.ids)[2:]


TABLES = {
    "interactions": TableSchema({"user": "user", "item": "item"}, vocabulary_fields=("user", "item")),
    "follows": TableSchema(
        {"follower": "user", "followee": "user"},
        vocabulary_fields=("follower", "followee"),
        join_fields=("follower", "followee"),
    ),
    "reviews": TableSchema(
        {"user": "user", "item": "item"}, vocabulary_fields=("words",), is_keyed_by_pair=True, lists={"words": "word"}
    ),
    "leaders": TableSchema({"user": "user"}, join_fields=("user",)),
    "tags": TableSchema(
        {"item": "item", "tag": "tag", "user": "user"},
        vocabulary_fields=("tag", "user"),
        join_fields=("item",),
        optional_fields=("user",),
        is_keyed_by_pair=True,
    ),
    "items": TableSchema({"item": "item"}, vocabulary_fields=("item",), join_fields=("item",)),
    "titles": TableSchema(
        {"item": "item"}, vocabulary_fields=("words", "entities"), lists={"words": "word", "entities": "entity"}
    ),
    "descriptions": TableSchema({"item": "item"}, vocabulary_fields=("words",), lists={"words": "word"}),
    "images": TableSchema({"item": "item"}),
    "item_links": TableSchema({"source": "item", "target": "item"}, join_fields=("source", "target")),
    "attributes": TableSchema(
        {"item": "item", "value": "entity", "relation": "relation"},
        vocabulary_fields=("value", "relation"),
        join_fields=("item",),
    ),
    "triples": TableSchema(
        {"head": "entity", "tail": "entity", "relation": "relation"},
        vocabulary_fields=("head", "tail", "relation"),
        join_fields=("head", "tail"),
    ),
    "item_entities": TableSchema({"item": "item", "entity": "entity"}, join_fields=("item",)),
}


def build_graph_schema(tables: Iterable[str]) -> tfgnn.GraphSchema:
    """Build a schema with one edge set per table. Nodes have no features: a node's index is its vocabulary index."""
    schema = tfgnn.GraphSchema()
    for name in NODE_SETS:
        schema.node_sets[name].description = f"Line n of vocabularies/{name}.txt is node n."
    for name in tables:
        table = TABLES[name]
        if table.is_edge_set:
            edge_set = schema.edge_sets[name]
            edge_set.source, edge_set.target = (table.ids[field] for field in table.endpoints)
            for feature in table.features:
                edge_set.features[feature].dtype = tf.int32.as_datatype_enum
    return schema
