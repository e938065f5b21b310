"""One-shot requests for top-k recommendations. For repeated requests, reuse a client from `serving.client`."""

from collections.abc import Sequence

from serving.client import GrpcClient, RestClient


def lists_over_rest(model_url: str, users: Sequence[str]) -> list[dict]:
    """Return a dict for each user, with the keys `item_ids`, `scores` and `source`."""
    with RestClient(model_url) as client:
        return [recommendations._asdict() for recommendations in client.top_items(users)]


def lists_over_grpc(target: str, model_name: str, users: Sequence[str]) -> list[list[str]]:
    """Return each user's recommended item IDs."""
    with GrpcClient(target, model_name) as client:
        return [recommendations.item_ids for recommendations in client.top_items(users)]
