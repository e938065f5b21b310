"""Run a complete job on a synthetic shop, serve the export, and query it over REST and gRPC."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from configs.command_line import silence_imports
from configs.errors import exit_on_user_error
from configs.loading import load_config
from trainer.runtime.console import configure_console

if TYPE_CHECKING:
    from preprocessing.synthetic_data import Shop

DEFAULT_OVERRIDES = ("model.name=auto", "train.time_budget=75")
SERVED_MODEL_NAME = "shop"
COLD_START_USER_ID = "someone.new"
KNOWN_USER_COUNT = 2
SHOWN_ITEM_COUNT = 5


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m trainer.demo", description=__doc__)
    parser.add_argument("--job-dir", type=Path, default=Path("jobs/demo"), help="default: %(default)s")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for trainer.task")
    arguments = parser.parse_args()
    configure_console()
    with silence_imports():
        from preprocessing.synthetic_data import generate_shop
        from trainer.job.runner import run_job

    job_dir = arguments.job_dir.resolve()
    shop = generate_shop()
    config_path = shop.write(job_dir / "synthetic-shop")
    print(f"This shop is synthetic, so its metrics say nothing about real data. Its config: {config_path}\n")
    with exit_on_user_error():
        config = load_config(str(config_path), [*DEFAULT_OVERRIDES, *arguments.overrides])
        result = run_job(config, str(job_dir))
    print(f"\n{result.summary}")

    export_directory = Path(result.version_directory).parent
    _print_recommendations(export_directory, _select_example_users(shop))
    flags = f"--model_name={SERVED_MODEL_NAME} --model_base_path={export_directory} --rest_api_port=8501"
    print(f"\nTo serve it again: python -m serving.server {flags}")


def _select_example_users(shop: Shop) -> dict[str, list[str]]:
    """Return the purchases of a few known users and of one cold-start user, by user ID."""
    table = shop.purchases.group_by("user", use_threads=False).aggregate([("item", "distinct")])
    purchases = {row["user"]: row["item_distinct"] for row in table.slice(0, KNOWN_USER_COUNT).to_pylist()}
    return purchases | {COLD_START_USER_ID: []}


def _print_recommendations(export_directory: Path, purchases: dict[str, list[str]]) -> None:
    with silence_imports():
        from serving.calls import lists_over_grpc, lists_over_rest
        from serving.server.launcher import launch_server

    user_ids = list(purchases)
    with launch_server(export_directory, SERVED_MODEL_NAME) as server:
        print(f"\n{server.ready_line}")
        rest_responses = lists_over_rest(server.rest_url, user_ids)
        grpc_responses = lists_over_grpc(server.grpc_target, SERVED_MODEL_NAME, user_ids)
    for user_id, rest_response, grpc_item_ids in zip(user_ids, rest_responses, grpc_responses, strict=True):
        print(f"\n{user_id} bought {_format_items(purchases[user_id]) or 'nothing'}")
        print(f"  REST ({rest_response['source']}): {_format_items(rest_response['item_ids'])}")
        print(f"  gRPC: {_format_items(grpc_item_ids)}")


def _format_items(item_ids: list[str]) -> str:
    return ", ".join(item_ids[:SHOWN_ITEM_COUNT])


if __name__ == "__main__":
    main()
