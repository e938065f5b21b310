"""The signatures of an export. They validate a request, and convert between external IDs and indices."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from configs.job import ExportConfig
from serving.retrieval.explanations import Slots
from serving.retrieval.recommender import Filters, Recommender
from serving.scoring.ops.top_k import NO_SCORE
from serving.scoring.query import Query

ID_SPEC = tf.TensorSpec([None], tf.string)
ID_LIST_SPEC = tf.TensorSpec([None, None], tf.string)
RECOMMEND_SPECS = {
    "user_id": ID_SPEC,
    "k": tf.TensorSpec([None], tf.int32),
    "recent_items": ID_LIST_SPEC,
    "follows": ID_LIST_SPEC,
    "exclude": ID_LIST_SPEC,
    "categories": ID_LIST_SPEC,
}

type Outputs = dict[str, tf.Tensor]


class _UnsharedFileInitializer(tf.lookup.TextFileInitializer):
    """TensorFlow shares a table between all initializers of one path, even after the file has changed."""

    _shared_name = ""


class IdLookup(tf.Module):
    """Maps IDs to indices, from a file with one ID on each line. The file becomes an asset of the export."""

    def __init__(self, path: str) -> None:
        super().__init__()
        columns = tf.lookup.TextFileIndex
        initializer = _UnsharedFileInitializer(path, tf.string, columns.WHOLE_LINE, tf.int64, columns.LINE_NUMBER)
        self._table = tf.lookup.StaticHashTable(initializer, default_value=-1)

    def find_indices(self, ids: tf.Tensor) -> tf.Tensor:
        """Return the index of each ID, or -1 if it is unknown."""
        return tf.cast(self._table.lookup(ids), tf.int32)


class RecommenderModule(tf.Module):
    """The module that is saved. Inputs and outputs lead with a batch dimension, and rows are independent."""

    def __init__(
        self,
        recommender: Recommender,
        user_vocabulary_path: str,
        item_vocabulary_path: str,
        categories: list[str],
        config: ExportConfig,
    ) -> None:
        """Store the tensors of `recommender` in variables.

        Raises:
            ValueError: If a request feature of the scorer has the name of a standard input of `recommend`.
        """
        super().__init__()
        if reserved_names := recommender.ranker.scorer.feature_defaults.keys() & RECOMMEND_SPECS.keys():
            raise ValueError(f"feature_defaults uses names that are inputs of `recommend`: {sorted(reserved_names)}.")
        self._users = IdLookup(user_vocabulary_path)
        self._items = IdLookup(item_vocabulary_path)
        self._top_k = config.top_k
        self._max_k = max(config.max_k, config.top_k)
        self._min_follows = config.min_follows
        initializer = tf.lookup.KeyValueTensorInitializer(["", *categories], tf.range(-1, len(categories)))
        self._categories = tf.lookup.StaticHashTable(initializer, default_value=len(categories))
        with tf.io.gfile.GFile(item_vocabulary_path, "rb") as file:
            # Shifted by one, so that index -1, an empty slot, maps to "".
            self._item_ids = tf.Variable([b"", *file.read().split(b"\n")[:-1]], trainable=False)
        # Variables are stored outside the graph, which is limited to 2 GB. A tensor that occurs twice gets only one.
        tensors = {id(leaf): leaf for leaf in tf.nest.flatten(recommender) if tf.is_tensor(leaf)}
        variables = {key: tf.Variable(tensor, trainable=False) for key, tensor in tensors.items()}
        self._stored_variables = list(variables.values())
        stored = tf.nest.map_structure(lambda leaf: variables.get(id(leaf), leaf), recommender)
        self._get_stored = lambda: stored  # A closure, since attribute tracking would rebuild the named tuples.

    def build_signatures(self) -> dict[str, tf.types.experimental.ConcreteFunction]:
        """Trace the signatures, for `tf.saved_model.save`."""
        scorer = self._get_stored().ranker.scorer
        feature_specs = {
            name: tf.TensorSpec([None, *value.shape], value.dtype) for name, value in scorer.feature_defaults.items()
        }
        signatures = {
            "serving_default": _trace_signature(self.recommend_top_items, user_id=ID_SPEC),
            "recommend": _trace_signature(self.recommend, **RECOMMEND_SPECS, **feature_specs),
            "rank": _trace_signature(self.rank, user_id=ID_SPEC, item_ids=ID_LIST_SPEC),
            "similar_items": _trace_signature(self.find_similar_items, item_id=ID_SPEC),
            "explain": _trace_signature(self.explain, user_id=ID_SPEC, item_id=ID_SPEC),
        }
        if scorer.components.named_terms:
            signatures["score_parts"] = _trace_signature(self.score_parts, user_id=ID_SPEC, item_ids=ID_LIST_SPEC)
        return signatures

    def build_example_requests(self, user_id: str) -> dict[str, dict[str, Any]]:
        """Return valid inputs for each signature, with rows for the known `user_id` and for an unknown user."""
        scorer = self._get_stored().ranker.scorer
        item_id = self._item_ids[1].numpy().decode()
        user_ids = [user_id, ""]
        item_lists = [[item_id, ""], [item_id, ""]]
        features = {name: tf.stack([value, value]).numpy() for name, value in scorer.feature_defaults.items()}
        requests: dict[str, dict[str, Any]] = {
            "serving_default": {"user_id": user_ids},
            "recommend": {
                "user_id": user_ids,
                "k": [1, 1],
                "recent_items": item_lists,
                "follows": [[user_id], [user_id]],
                "exclude": [[""], [""]],
                "categories": [[""], [""]],
                **features,
            },
            "rank": {"user_id": user_ids, "item_ids": item_lists},
            "similar_items": {"item_id": [item_id, ""]},
            "explain": {"user_id": user_ids, "item_id": [item_id, item_id]},
        }
        if scorer.components.named_terms:
            requests["score_parts"] = requests["rank"]
        return requests

    def recommend_top_items(self, user_id: tf.Tensor) -> Outputs:
        """Implement the `serving_default` signature."""
        recommender = self._read_recommender()
        users = self._users.find_indices(_ensure_declared_shape(user_id, "user_id"))
        source = tf.where(recommender.ranker.is_personalized(Query.from_users(users)), "model", "popular")
        return self._build_outputs(*recommender.recommend_for_users(users, self._top_k)) | {"source": source}

    def recommend(
        self,
        user_id: tf.Tensor,
        k: tf.Tensor,
        recent_items: tf.Tensor,
        follows: tf.Tensor,
        exclude: tf.Tensor,
        categories: tf.Tensor,
        **features: tf.Tensor,
    ) -> Outputs:
        """Implement the `recommend` signature. `features` are those that the scorer declares."""
        recommender = self._read_recommender()
        k = _ensure_declared_shape(k, "k")
        # TF Serving merges requests into one batch, so an invalid row fails the call only if no other row is valid.
        is_valid = (k >= 0) & (k <= self._max_k)
        range_check = tf.Assert(
            tf.reduce_any(is_valid) | (tf.size(k) == 0), [f"k must be from 0 to {self._max_k} (export.max_k)"]
        )
        k = tf.where(is_valid, k, 0)
        size_checks = _assert_batch_sizes(
            user_id, recent_items=recent_items, follows=follows, exclude=exclude, categories=categories, k=k, **features
        )
        with tf.control_dependencies([range_check, *size_checks]):
            users = self._users.find_indices(user_id)
            accounts = self._users.find_indices(follows)
            history = self._find_item_indices(recent_items)
            filters = Filters(tf.concat([history, self._find_item_indices(exclude)], 1), self._categories[categories])
            features = {name: tf.identity(tensor) for name, tensor in features.items()}
        query = recommender.build_query(users, history, accounts, features, self._min_follows)
        items, scores = recommender.recommend_items(query, self._max_k, filters)

        width = tf.maximum(tf.reduce_max(k), 0)
        is_requested = tf.range(width) < k[:, None]
        items = tf.where(is_requested, items[:, :width], -1)
        scores = tf.where(is_requested, scores[:, :width], NO_SCORE)
        source = tf.where(recommender.ranker.is_personalized(query), "request", "popular")
        source = tf.where(query.is_known, "model", source)
        return self._build_outputs(items, scores) | {"source": tf.where(is_valid, source, "invalid_k")}

    def rank(self, user_id: tf.Tensor, item_ids: tf.Tensor) -> Outputs:
        """Implement the `rank` signature."""
        scores = self._read_recommender().ranker.score_pairs(*self._parse_pairs(user_id, item_ids=item_ids))
        return {"scores": tf.where(item_ids == "", NO_SCORE, scores), "known": self._items.find_indices(item_ids) >= 0}

    def find_similar_items(self, item_id: tf.Tensor) -> Outputs:
        """Implement the `similar_items` signature."""
        items = self._find_item_indices(_ensure_declared_shape(item_id, "item_id"))
        return self._build_outputs(*self._read_recommender().find_similar_items(items, self._top_k))

    def explain(self, user_id: tf.Tensor, item_id: tf.Tensor) -> Outputs:
        """Implement the `explain` signature."""
        recommender = self._read_recommender()
        query, items = self._parse_pairs(user_id, item_id=item_id)
        scores = recommender.ranker.score_pairs(query, items[:, None])[:, 0]

        def explain_row(row: tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]) -> Slots:
            return recommender.explainer.explain_pair(*row, self._item_ids)

        slots = tf.map_fn(
            explain_row,
            (query.user_indices, items, scores, recommender.ranker.is_personalized(query)),
            fn_output_signature=Slots(tf.string, tf.string, tf.float32),
            parallel_iterations=1,
        )
        return slots._asdict()

    def score_parts(self, user_id: tf.Tensor, item_ids: tf.Tensor) -> Outputs:
        """Implement the `score_parts` signature."""
        return self._read_recommender().ranker.score_named_terms(*self._parse_pairs(user_id, item_ids=item_ids))

    def _read_recommender(self) -> Recommender:
        """Read every variable in full, which copies nothing. After one sparse read, each full read would copy it."""
        values = {id(variable): variable.value() for variable in self._stored_variables}
        return tf.nest.map_structure(lambda leaf: values.get(id(leaf), leaf), self._get_stored())

    def _build_outputs(self, items: tf.Tensor, scores: tf.Tensor) -> Outputs:
        return {"item_ids": tf.gather(self._item_ids, items + 1), "scores": scores}

    def _find_item_indices(self, item_ids: tf.Tensor) -> tf.Tensor:
        """Return -1 for unknown items, and for new items unless the model embeds them."""
        items = self._items.find_indices(item_ids)
        return tf.where(items < self._get_stored().ranker.num_items, items, -1)

    def _parse_pairs(self, user_id: tf.Tensor, **item_input: tf.Tensor) -> tuple[Query, tf.Tensor]:
        """Return a plain query and item indices. `item_input` is one tensor of item IDs, under its input name."""
        with tf.control_dependencies(_assert_batch_sizes(user_id, **item_input)):
            return Query.from_users(self._users.find_indices(user_id)), self._find_item_indices(*item_input.values())


def _trace_signature(
    method: Callable[..., Outputs], /, **specs: tf.TensorSpec
) -> tf.types.experimental.ConcreteFunction:
    named_specs = {name: tf.TensorSpec.from_spec(spec, name) for name, spec in specs.items()}
    return tf.function(method, autograph=False).get_concrete_function(**named_specs)


def _assert_batch_sizes(user_id: tf.Tensor, **inputs: tf.Tensor) -> list[tf.Operation]:
    """Return assertions that each of `inputs` has its declared shape, and one row for each `user_id`."""
    batch_size = tf.size(_ensure_declared_shape(user_id, "user_id"))
    assertions = []
    for name, tensor in inputs.items():
        row_count = tf.shape(_ensure_declared_shape(tensor, name))[0]
        unit = "value" if tensor.shape.rank == 1 else "list"
        assertions.append(tf.Assert(row_count == batch_size, [f"{name} needs one {unit} for each user_id"]))
    return assertions


def _ensure_declared_shape(tensor: tf.Tensor, name: str) -> tf.Tensor:
    """Check an input against its static shape at run time, since TF Serving does not compare it with the signature."""
    return tf.ensure_shape(tensor, tensor.shape, name=f"shape_of_{name}")
