"""The preprocessing baseline: a conventional Beam pipeline with one element for each row.

Usage: `python -m benchmarks.performance.beam_baseline CSV OUTPUT_DIRECTORY [Beam options]`. It writes vocabularies and,
for a random per-user split with repeats merged, TFRecords of the interactions and of the graph's edges.
"""

import csv
import random
import sys
from collections.abc import Iterable, Iterator

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.pvalue import AsSingleton

from configs.command_line import silence_imports

with silence_imports():
    from tensorflow.core.example.example_pb2 import Example

Row = tuple[int, float]
"""An item index and a rating."""


def parse_line(line: str) -> tuple[str, str, float]:
    user, item, rating = next(csv.reader([line]))
    return user, item, float(rating)


def split_user_rows(user: int, rows: Iterable[Row]) -> Iterator[tuple[str, int, list[Row]]]:
    """Merge a user's repeated items, and hold out 10% each for test and validation."""
    distinct_rows = list(dict(rows).items())
    random.Random(user).shuffle(distinct_rows)
    held_out_count = (len(distinct_rows) + 5) // 10
    yield "test", user, distinct_rows[:held_out_count]
    yield "validation", user, distinct_rows[held_out_count : 2 * held_out_count]
    yield "train", user, distinct_rows[2 * held_out_count :]


def encode_interactions(split: str, user: int, rows: list[Row]) -> Iterator[bytes]:
    for item, rating in rows:
        example = Example()
        example.features.feature["user"].int64_list.value.append(user)
        example.features.feature["item"].int64_list.value.append(item)
        example.features.feature["rating"].float_list.value.append(rating)
        yield example.SerializeToString()


def encode_edges(split: str, user: int, rows: list[Row]) -> bytes:
    example = Example()
    for name, values in (("size", [len(rows)]), ("source", [user] * len(rows)), ("target", dict(rows))):
        example.features.feature[f"edges/interactions.#{name}"].int64_list.value.extend(values)
    return example.SerializeToString()


def build_vocabulary(ids: list[str]) -> dict[str, int]:
    return {value: index for index, value in enumerate(sorted(ids))}


def main(input_path: str, output_directory: str, *beam_options: str) -> None:
    with beam.Pipeline(options=PipelineOptions(["--runner=FnApiRunner", *beam_options])) as pipeline:
        rows = pipeline | beam.io.ReadFromText(input_path, skip_header_lines=1) | beam.Map(parse_line)
        vocabularies = []
        for column, kind in enumerate(("user", "item")):
            values = rows | f"{kind} column" >> beam.Map(lambda row, index: row[index], column)
            ids = values | f"{kind} IDs" >> (beam.Distinct() | beam.combiners.ToList())
            _ = ids | f"{kind} file" >> (beam.FlatMap(sorted) | beam.io.WriteToText(f"{output_directory}/{kind}"))
            vocabularies.append(AsSingleton(ids | f"{kind} vocabulary" >> beam.Map(build_vocabulary)))
        encoded = rows | beam.Map(lambda row, users, items: (users[row[0]], (items[row[1]], row[2])), *vocabularies)
        groups = encoded | beam.GroupByKey() | beam.FlatMapTuple(split_user_rows)
        for split in ("train", "validation", "test"):
            split_groups = groups | split >> beam.Filter(lambda group, split: group[0] == split, split)
            encoders = {"rows": beam.FlatMapTuple(encode_interactions), "edges": beam.MapTuple(encode_edges)}
            for name, encoder in encoders.items():
                writer = beam.io.WriteToTFRecord(f"{output_directory}/{split}-{name}")
                _ = split_groups | f"{split} {name}" >> (encoder | writer)
        row_count = groups | "sizes" >> beam.Map(lambda group: len(group[2])) | beam.CombineGlobally(sum)
        _ = row_count | "count" >> beam.io.WriteToText(f"{output_directory}/count", shard_name_template="")


if __name__ == "__main__":
    main(*sys.argv[1:])
