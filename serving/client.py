"""A client for an export's signatures, on the embedded server or on TensorFlow Serving.

with RestClient("http://127.0.0.1:8501/v1/models/shop") as client:
    print(client.recommend("ann", k=5, exclude=["tea"]).item_ids)
"""

import abc
import json
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import grpc
import urllib3
from grpc import StatusCode

from serving.http_statuses import to_status_code

PADDING = ""
LIST_WIDTH = 100
TIMEOUT_SECONDS = 30.0

_Columns = Mapping[str, list[Any]]


class ServingError(Exception):
    """A failed call, with the server's message. Over REST, `code` is derived from the HTTP status."""

    def __init__(self, message: str, code: StatusCode = StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message, code)
        self.message = message
        self.code = code

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class Recommendations(NamedTuple):
    """One user's top-k items, best first. `source` names the model or the fallback that produced them."""

    item_ids: list[str]
    scores: list[float]
    source: str


class ScoredItem(NamedTuple):
    item_id: str
    score: float


class Candidate(NamedTuple):
    """An item that `rank` has scored."""

    item_id: str
    score: float
    known: bool


class Reason(NamedTuple):
    """One explanation of a recommendation."""

    kind: str
    subject: str
    weight: float


class Client(abc.ABC):
    """A thread-safe client that keeps its connections open until `close`.

    Args:
        list_width: The width to which list inputs are padded. TF Serving batches only requests of equal width.
        timeout_seconds: The deadline of a gRPC call, or the connect and read timeout of a REST call.
    """

    def __init__(self, list_width: int, timeout_seconds: float) -> None:
        self._list_width = list_width
        self._timeout_seconds = timeout_seconds

    def top_items(self, user_ids: Iterable[str]) -> list[Recommendations]:
        """Return each user's `export.top_k` best items, from the `serving_default` signature."""
        users = _validate_ids("user_ids", user_ids)
        return _parse_recommendations(self._run_signature("serving_default", {"user_id": users})) if users else []

    def recommend(
        self,
        user_id: str,
        k: int,
        *,
        recent_items: Iterable[str] = (),
        follows: Iterable[str] = (),
        exclude: Iterable[str] = (),
        categories: Iterable[str] = (),
    ) -> Recommendations:
        """Return up to `k` items for one user.

        Args:
            user_id: The user. A cold-start user is scored from `recent_items` and `follows`.
            k: The maximum number of items, from 0 to `export.max_k`.
            recent_items: IDs of items that the user recently interacted with, oldest first.
            follows: IDs of accounts that the user follows.
            exclude: IDs of items not to recommend.
            categories: If not empty, only items in these categories are recommended.
        """
        list_inputs = {"recent_items": recent_items, "follows": follows, "exclude": exclude, "categories": categories}
        inputs = {name: [self._pad_ids(name, ids)] for name, ids in list_inputs.items()}
        outputs = self._run_signature(
            "recommend", {**_build_single_row(user_id=user_id), "k": [_validate_k(k)], **inputs}
        )
        (recommendations,) = _parse_recommendations(outputs)
        if recommendations.source == "invalid_k":  # The server batched this request with a valid one.
            raise ServingError(f"k must be from 0 to the export's max_k; got {k}.")
        return recommendations

    def rank(self, user_id: str, item_ids: Iterable[str]) -> list[Candidate]:
        """Return the score of each item, in the order of `item_ids`."""
        items = _validate_ids("item_ids", item_ids)
        outputs = self._run_signature(
            "rank", {**_build_single_row(user_id=user_id), "item_ids": [self._pad_ids("item_ids", items)]}
        )
        # `items` is shorter than the outputs, so this drops the padding.
        return list(map(Candidate, items, outputs["scores"][0], outputs["known"][0], strict=False))

    def similar_items(self, item_id: str) -> list[ScoredItem]:
        """Return the items most similar to `item_id`, best first."""
        outputs = self._run_signature("similar_items", _build_single_row(item_id=item_id))
        return _parse_scored_items(outputs["item_ids"][0], outputs["scores"][0])

    def explain(self, user_id: str, item_id: str) -> list[Reason]:
        """Return the explanations for recommending `item_id` to `user_id`."""
        outputs = self._run_signature("explain", _build_single_row(user_id=user_id, item_id=item_id))
        explanations = map(Reason, outputs["kinds"][0], outputs["subjects"][0], outputs["weights"][0], strict=True)
        return [explanation for explanation in explanations if explanation.kind != PADDING]

    @abc.abstractmethod
    def version_states(self) -> dict[int, str]:
        """Return the state of each version. The model is ready if one is `AVAILABLE`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Close the connections."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abc.abstractmethod
    def _run_signature(self, signature: str, inputs: _Columns) -> _Columns:
        """Run a signature. Inputs and outputs are in columnar form, as nested lists."""

    def _pad_ids(self, name: str, ids: Iterable[str]) -> list[str]:
        values = _validate_ids(name, ids)
        if len(values) > self._list_width:
            raise ServingError(
                f"{name} has {len(values)} IDs and the client's list_width is {self._list_width}. "
                "Send fewer IDs, or create the client with a larger list_width."
            )
        return values + [PADDING] * (self._list_width - len(values))


class RestClient(Client):
    """A REST client. `model_url` ends in `/v1/models/NAME`, optionally followed by `/versions/N` or `/labels/LABEL`."""

    def __init__(
        self, model_url: str, *, list_width: int = LIST_WIDTH, timeout_seconds: float = TIMEOUT_SECONDS
    ) -> None:
        super().__init__(list_width, timeout_seconds)
        self._model_url = model_url.rstrip("/")
        self._connections = urllib3.PoolManager(maxsize=16, retries=False, timeout=timeout_seconds)

    def version_states(self) -> dict[int, str]:
        return {int(row["version"]): row["state"] for row in self._send_request("GET", "")["model_version_status"]}

    def close(self) -> None:
        self._connections.clear()

    def _run_signature(self, signature: str, inputs: _Columns) -> _Columns:
        return self._send_request("POST", ":predict", {"signature_name": signature, "inputs": inputs})["outputs"]

    def _send_request(self, method: str, suffix: str, body: object = None) -> Any:
        url = self._model_url + suffix
        try:
            response = self._connections.request(method, url, json=body)
        except urllib3.exceptions.HTTPError as error:
            is_timeout = isinstance(error, urllib3.exceptions.ReadTimeoutError)
            code = StatusCode.DEADLINE_EXCEEDED if is_timeout else StatusCode.UNAVAILABLE
            raise ServingError(f"No response from {url}: {error}", code) from error
        try:
            document = json.loads(response.data)
            if response.status == 200:
                return document
            message = document["error"]
        except ValueError, KeyError, TypeError:  # A wrong URL path, or a proxy's error page.
            message = f"{url} returned {response.status} with {response.data[:200]!r}, which is not TF Serving's JSON"
        raise ServingError(message, to_status_code(response.status))


class GrpcClient(Client):
    """A gRPC client. `target` is `HOST:PORT`. TF Serving's stubs load TensorFlow, so they are imported lazily."""

    def __init__(
        self,
        target: str,
        model_name: str,
        *,
        version: int | None = None,
        label: str | None = None,
        list_width: int = LIST_WIDTH,
        timeout_seconds: float = TIMEOUT_SECONDS,
    ) -> None:
        from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
        from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

        super().__init__(list_width, timeout_seconds)
        if version is not None and label is not None:
            raise ServingError("Pass either version or label, not both.")
        wrapped_version = None if version is None else {"value": version}
        self._model_spec = {"name": model_name, "version": wrapped_version, "version_label": label}
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        self._channel = grpc.insecure_channel(target, options)
        self._prediction_stub = PredictionServiceStub(self._channel)
        self._model_stub = ModelServiceStub(self._channel)

    def version_states(self) -> dict[int, str]:
        from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest

        response = self._send_request(
            self._model_stub.GetModelStatus, GetModelStatusRequest(model_spec=self._model_spec)
        )
        return {row.version: row.State.Name(row.state) for row in response.model_version_status}

    def close(self) -> None:
        self._channel.close()

    def _run_signature(self, signature: str, inputs: _Columns) -> _Columns:
        import tensorflow as tf
        from tensorflow_serving.apis.predict_pb2 import PredictRequest

        tensors = {name: tf.make_tensor_proto(values) for name, values in inputs.items()}
        request = PredictRequest(model_spec={**self._model_spec, "signature_name": signature}, inputs=tensors)
        outputs = self._send_request(self._prediction_stub.Predict, request).outputs
        return {name: _decode_strings(tf.make_ndarray(tensor).tolist()) for name, tensor in outputs.items()}

    def _send_request(self, method: Callable[..., Any], request: object) -> Any:
        try:
            return method(request, self._timeout_seconds)
        except grpc.RpcError as error:
            raise ServingError(error.details(), error.code()) from error


def _validate_ids(name: str, ids: Iterable[str]) -> list[str]:
    if isinstance(ids, str):  # A string is an iterable of its characters.
        raise ServingError(f"{name} must be a list of IDs; got the string {ids!r}. Wrap it in a list.")
    values = list(ids)
    for value in values:
        if not isinstance(value, str):
            raise ServingError(f"IDs must be strings, but {name} contains {value!r}. Convert it with str().")
    return values


def _validate_k(k: int) -> int:
    if not hasattr(k, "__index__"):
        raise ServingError(f"k must be an integer; got {k!r}.")
    return operator.index(k)


def _build_single_row(**ids: str) -> _Columns:
    return {name: _validate_ids(name, [value]) for name, value in ids.items()}


def _parse_scored_items(item_ids: list[str], scores: list[float]) -> list[ScoredItem]:
    return [item for item in map(ScoredItem, item_ids, scores, strict=True) if item.item_id != PADDING]


def _parse_recommendations(outputs: _Columns) -> list[Recommendations]:
    rows = map(_parse_scored_items, outputs["item_ids"], outputs["scores"], strict=True)
    return [
        Recommendations([item.item_id for item in row], [item.score for item in row], source)
        for row, source in zip(rows, outputs["source"], strict=True)
    ]


def _decode_strings(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decode_strings, value))
    return value.decode() if isinstance(value, bytes) else value
