"""Runs the commands and examples of the README and the manual, on a synthetic shop under the names that they use."""

import gzip
import importlib
import json
import re
import shlex
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from configs.command_line import parse_job_arguments
from configs.loading import load_config
from preprocessing.readers.sources import choose_split_kind, find_sources
from preprocessing.synthetic_data import generate_shop
from serving.server.flags import parse_flags
from serving.server.launcher import launch_server

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FAST_OVERRIDES = ["train.epochs=1", "train.time_budget=0.01", "train.refit=false", "model.search={}"]


def find_code_blocks(language):
    return [text for page in PAGES for text in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)]


def find_commands(module):
    """Return the arguments of each documented command of `module`, without the optional ones in brackets."""
    lines = re.findall(rf"^python -m {module} (.*)", "".join(find_code_blocks("sh")).replace("\\\n", ""), re.M)
    found = [shlex.split(re.sub(r"\[.*?\]", "", line), comments=True) for line in lines]
    assert found
    return found


def is_local(arguments):
    return not any(word.startswith("--runner") or "://" in word for word in arguments)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    shop = generate_shop(1, 60, 50, purchases_per_user=10)
    rows, items = shop.purchases, shop.items

    def write_table_file(path, table, **columns):
        table = table.select(list(columns.values())).rename_columns(list(columns))
        (directory / path).parent.mkdir(exist_ok=True)
        csv.write_csv(table, directory / path, csv.WriteOptions(delimiter="," if path.endswith(".csv") else "\t"))

    write_table_file("orders.csv", rows, customer="user", sku="item", ordered_at="time")
    pq.write_table(items.rename_columns({"item": "sku"}), directory / "catalog.parquet")
    write_table_file("ratings.csv", rows, user="user", item="item", rating="rating", review="review")
    write_table_file("follows.csv", shop.follows, follower="follower", followee="followee")
    write_table_file("tags.csv", items, item="item", tag="brand")
    write_table_file("exports/artists.csv", items, id="item", genres="category")
    (directory / "exports/plays-1.tsv.gz").write_bytes(gzip.compress(b"userID\tartistID\tplays\nann\tabba\t3\n"))
    (directory / "exports/kg.txt").write_text("abba from sweden\n")
    (directory / "shop.yaml").write_text(find_code_blocks("yaml")[0])
    return directory


@pytest.fixture(scope="module")
def trained_directory(directory):
    with chdir(directory):
        for arguments in filter(is_local, find_commands("trainer.task")):
            if "shop.yaml" in arguments:
                importlib.import_module("trainer.task").main([*arguments, *FAST_OVERRIDES])
    return directory


def test_every_config_finds_its_columns(directory):
    examples = [text for text in find_code_blocks("yaml") if "\ndata:" in f"\n{text}"]
    assert len(examples) >= 3
    for text in examples:
        (directory / "example.yaml").write_text(text)
        data = load_config(str(directory / "example.yaml")).data
        sources = find_sources(data)
        assert {source.name for source in sources} == data.get_tables().keys()
        assert choose_split_kind(data, sources) in ("time", "random")


def test_commands_that_need_other_data_or_machines_have_valid_arguments(directory):
    with chdir(directory):
        for module, more in (("trainer.task", {}), ("preprocessing.task", {}), ("trainer.compare", {"models": ""})):
            for arguments in find_commands(module):
                arguments = [re.sub(r"\w+://.*\.yaml$", "shop.yaml", word) for word in arguments]
                assert parse_job_arguments(module, None, arguments, **more).config.data.interactions
        for arguments in find_commands("serving.server"):
            assert parse_flags(arguments).rest_api_port == 8501


def test_local_commands_and_every_request_succeed(trained_directory, capsys):
    with chdir(trained_directory):
        for module in ("preprocessing.task", "serving.batch"):
            for arguments in filter(is_local, find_commands(module)):
                importlib.import_module(module).main(arguments)
    assert "recommendations for 60 users" in capsys.readouterr().out
    assert json.loads((trained_directory / "jobs/shop/metrics.json").read_text())["model"] == "auto"

    with launch_server(trained_directory / "jobs/shop/export") as server:

        def replace_addresses(text):
            text = text.replace("http://127.0.0.1:8501/v1/models/shop", server.rest_url)
            return text.replace("127.0.0.1:8500", server.grpc_target)

        requests = [text for text in find_code_blocks("sh") if re.search("^curl ", text, re.M)]
        for text in requests:
            script = re.sub(r"^.*docker .*$", "", replace_addresses(text), flags=re.M).replace(
                "curl ", "curl --noproxy '*' "
            )
            assert "8501" not in script.replace(server.rest_url, "")
            output = subprocess.run(
                ["bash", "-ec", script.replace("python ", f"{sys.executable} ")],
                capture_output=True,
                text=True,
                check=True,
            ).stdout
            assert len(re.findall('"predictions"|"outputs"', output)) == script.count("curl ")
        for text in find_code_blocks("python"):
            exec(replace_addresses(text), {})
            assert capsys.readouterr().out
    assert len(requests) >= 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_target_exists(page):
    for path, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
