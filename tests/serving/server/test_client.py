"""The client, over both protocols, against a fake export."""

import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import pytest
from grpc import StatusCode

from serving.calls import lists_over_grpc, lists_over_rest
from serving.client import Client, GrpcClient, RestClient, ServingError
from serving.server.launcher import RunningServer
from tests.serving.server.helpers import INVALID, build_url

Connect = Callable[..., Client]


@pytest.fixture(params=["rest", "grpc"])
def connect(request: pytest.FixtureRequest, multi_model_server: RunningServer) -> Iterator[Connect]:
    def open_client(name: str = "store", target: str = "", timeout_seconds: float = 60, **selector: Any) -> Client:
        options = {"list_width": 3, "timeout_seconds": timeout_seconds}
        if request.param == "grpc":
            return clients.enter_context(
                GrpcClient(target or multi_model_server.grpc_target, name, **selector, **options)
            )
        path = f"/v1/models/{name}" + "".join(f"/{key}s/{value}" for key, value in selector.items())
        return clients.enter_context(
            RestClient(f"http://{target}{path}" if target else build_url(multi_model_server, path), **options)
        )

    with ExitStack() as clients:
        yield open_client


def get_serving_error(call: Callable[[], object]) -> ServingError:
    with pytest.raises(ServingError) as error_info:
        call()
    return error_info.value


def test_each_signature_returns_python_values_without_padding(connect: Connect) -> None:
    client = connect()
    top = (["tea", "jam", "茶"], [3.0, 2.0, 1.0])
    assert client.top_items(["ann", "eve"]) == [(*top, "model"), (*top, "popular")]
    assert client.top_items([]) == []
    assert client.recommend("ann", np.int64(2))[:2] == (["tea", "jam"], [3.0, 2.0])
    assert client.recommend("ann", 4)[:2] == top
    assert client.rank("ann", ["milk", "tea"]) == [("milk", 4.0, False), ("tea", 3.0, True)]
    assert client.similar_items("milk") == [("tea", 3.0), ("jam", 2.0)]
    assert client.similar_items("unknown") == []
    assert client.explain("ann", "茶") == [("friend", "ann", 0.75), ("item", "茶", 0.25)]
    assert client.version_states() == {3: "AVAILABLE", 2: "AVAILABLE"}


def test_every_list_is_padded_to_one_width(connect: Connect) -> None:
    response = connect().recommend("ann", 1, recent_items=["a"], follows=("b", "c"), exclude=iter("def"))
    assert response.source == "ann categories=,, exclude=d,e,f follows=b,c, recent_items=a,,"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"exclude": list("abcd")}, "exclude has 4 IDs and the client's list_width is 3"),
        ({"follows": "bob"}, "Wrap it in a list"),
        ({"user_id": 7}, "IDs must be strings"),
        ({"k": 1.5}, "k must be an integer"),
        ({"k": 5}, "k is over max_k"),
    ],
)
def test_an_invalid_argument_raises_serving_error(connect: Connect, arguments: dict[str, Any], message: str) -> None:
    error = get_serving_error(lambda: connect().recommend(**{"user_id": "ann", "k": 1, **arguments}))
    assert error.code == INVALID
    assert message in error.message


def test_a_version_or_a_label_can_be_selected(connect: Connect) -> None:
    for selector, score in (({}, 1.5), ({"version": 9}, 3.0), ({"label": "stable"}, 3.0)):
        assert connect("shop", **selector).rank("ann", ["tea"])[0].score == score


def test_an_error_has_the_servers_code_and_message(connect: Connect) -> None:
    error = get_serving_error(lambda: connect("other").top_items(["ann"]))
    assert error.code == StatusCode.NOT_FOUND
    assert str(error) == "NOT_FOUND: Servable not found for request: Latest(other)"


def test_connection_failure_and_timeout_raise_serving_error(connect: Connect) -> None:
    with socket.socket() as idle_socket:
        idle_socket.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{idle_socket.getsockname()[1]}"
        with connect(target=target) as client:
            assert get_serving_error(client.version_states).code == StatusCode.UNAVAILABLE
    with socket.create_server(("127.0.0.1", 0)) as idle_socket:
        client = connect(target=f"127.0.0.1:{idle_socket.getsockname()[1]}", timeout_seconds=0.1)
        assert get_serving_error(client.version_states).code == StatusCode.DEADLINE_EXCEEDED


def test_a_non_json_response_raises_serving_error(multi_model_server: RunningServer) -> None:
    with RestClient(build_url(multi_model_server, "/store")) as client:
        assert "returned 404" in get_serving_error(client.version_states).message


def test_one_shot_functions(multi_model_server: RunningServer) -> None:
    response = {"item_ids": ["milk"], "scores": [2.0], "source": "popular"}
    assert lists_over_rest(multi_model_server.rest_url, ["eve"]) == [response]
    assert lists_over_grpc(multi_model_server.grpc_target, "shop", ["eve", "ann"]) == [["milk"], ["tea", "jam"]]


def test_rest_does_not_import_tensorflow(multi_model_server: RunningServer) -> None:
    script = (
        "import sys, serving.calls as c; c.lists_over_rest(sys.argv[1], ['ann']); print('tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, multi_model_server.rest_url], text=True) == "False\n"
