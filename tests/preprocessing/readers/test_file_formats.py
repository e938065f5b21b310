"""Every table, in every common file format, gives the same rows and the same dataset as plain CSV."""

import csv
import dataclasses
import datetime
import gzip
import io
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from configs.data import DataConfig
from preprocessing.readers.row_validation import read_validated_batches
from preprocessing.readers.sources import find_sources
from tests.support.helpers import build_dataset_from_files

FORMATS = {"csv": ",", "semicolons.csv": ";", "tsv": "\t", "txt": " ", "dat": "::", "jsonl": ""}
USERS = ["007", "7", "NA", "Zoë", "null", "12345678901234567890"]
ITEMS = ["7", "tea", "日本", "1e3", "0.50", "42"]


def generate_tables():
    rng = np.random.default_rng(0)
    start = datetime.datetime(2024, 3, 5, tzinfo=datetime.UTC)

    def sample_time():
        return start + datetime.timedelta(minutes=int(rng.integers(40_000)))

    pairs = [(user, item) for user in USERS for item in ITEMS if rng.random() < 0.7]
    return {
        "interactions": [
            {"user": u, "item": i, "rating": int(rng.integers(1, 11)) / 2, "plays": 750 * n, "time": sample_time()}
            for n, (u, i) in enumerate(pairs)
        ],
        "follows": [
            {"follower": a, "followee": b, "time": sample_time()} for a, b in zip(USERS, USERS[::-1], strict=True)
        ],
        "leaders": [{"user": user} for user in USERS[:4]],
        "tags": [{"item": item, "tag": f"t{n % 3}", "user": user} for n, (user, item) in enumerate(pairs[:9])],
        "items": [{"item": item, "category": f"c{n % 2}", "brand": f"b{n % 3}"} for n, item in enumerate(ITEMS)],
        "triples": [{"head": f"e{n}", "relation": "is", "tail": f"e{n + 1}"} for n in range(6)],
        "item_entities": [{"item": item, "entity": f"e{n}"} for n, item in enumerate(ITEMS)],
        "item_links": [{"source": a, "target": b} for a, b in zip(ITEMS, ITEMS[::-1], strict=True)],
    }


TABLES = generate_tables()
SETTINGS = {"interactions": {"weight": "plays"}, "items": {"attributes": ["brand"]}}


def keep_value(value):
    return value


@dataclasses.dataclass(frozen=True)
class Variant:
    """One way to serialize a table. Each function transforms the values, the records, the lines or the bytes."""

    time: Callable = lambda time: f"{time:%Y-%m-%dT%H:%M:%S}Z"
    number: Callable = keep_value
    text: Callable = keep_value
    record: Callable = keep_value
    key: Callable = keep_value
    lines: Callable = lambda lines, separator: lines
    content: Callable = keep_value
    name: Callable = keep_value
    quoting: int | None = csv.QUOTE_MINIMAL
    """None disables quoting."""
    formats: tuple[str, ...] = tuple(FORMATS)
    has_header: bool = True
    dropped: dict[str, int] = dataclasses.field(default_factory=dict)

    def serialize_table(self, table, suffix):
        """Return the file's name and bytes, and the table's settings."""
        formatters = {datetime.datetime: self.time, str: self.text, int: self.number, float: self.number}
        records = [
            self.record({key: formatters[type(cell)](cell) for key, cell in row.items()}) for row in TABLES[table]
        ]
        separator = FORMATS[suffix]
        keys = [self.key(key) for key in records[0]]
        rows = [list(record.values()) for record in records]
        if separator:
            header = [keys] if self.has_header else []
            lines = [self.join_cells(row, separator) for row in header + rows]
        else:
            lines = [json.dumps(dict(zip(keys, row, strict=True)), ensure_ascii=False) for row in rows]
        content = "".join(f"{line}\n" for line in self.lines(lines, separator)).encode()
        name = self.name(f"{table}.{suffix}")
        settings = {"path": name, **SETTINGS.get(table, {})} | ({} if self.has_header else {"columns": keys})
        return name, self.content(content), settings

    def join_cells(self, row, separator):
        if self.quoting is None or separator == "::":
            return separator.join(map(str, row))
        line = io.StringIO()
        csv.writer(line, delimiter=separator, quoting=self.quoting).writerow(row)
        return line.getvalue().removesuffix("\r\n")


def create_time_variant(pattern, hours=0):
    zone = datetime.timezone(datetime.timedelta(hours=hours))
    return Variant(time=lambda time: time.astimezone(zone).strftime(pattern))


def create_note_variant(*notes, **options):
    """Add an unused column whose cells are selected from `notes`."""
    return Variant(record=lambda row: row | {"note": notes[sum(repr(row).encode()) % len(notes)]}, **options)


def create_preamble_variant(*title, **options):
    settings = {"formats": TEXT, "dropped": {"above the table": len(title)}} | options
    return Variant(lines=lambda lines, sep: [line.replace("\t", sep) for line in title] + lines, **settings)


def create_empty_row_variant(row, **options):
    return Variant(
        lines=lambda lines, sep: [*lines[:2], row.replace("\t", sep), *lines[2:]], dropped={"empty row": 1}, **options
    )


def create_replacement_variant(old, new, count=-1, **options):
    return Variant(content=lambda content: content.replace(old, new, count), **options)


def format_european(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


BOM = "\ufeff".encode()
TEXT = ("csv", "semicolons.csv", "tsv", "txt", "dat")
JSON = ("jsonl",)
QUOTABLE = TEXT[:4]
DELIMITED = ("csv", "semicolons.csv", "tsv", "dat")
VARIANTS = {
    "byte-order mark": Variant(content=lambda content: BOM + content),
    "CRLF": create_replacement_variant(b"\n", b"\r\n"),
    "BOM and CRLF": Variant(content=lambda content: BOM + content.replace(b"\n", b"\r\n")),
    "CR": create_replacement_variant(b"\n", b"\r"),
    "mixed line ends": create_replacement_variant(b"\n", b"\r\n", 2),
    "no final line end": Variant(content=bytes.strip),
    "spaces at line ends": create_replacement_variant(b"\n", b"  \n"),
    "indented": Variant(lines=lambda lines, _: [f"  {line}" for line in lines]),
    "gzip": Variant(content=gzip.compress, name="{}.gz".format),
    "gzip with a BOM": Variant(content=lambda content: gzip.compress(BOM + content), name="{}.GZ".format),
    "name in capitals": Variant(name=str.upper),
    "name of a copy": Variant(name="Données [2024] (copy) {}".format),
    "header in capitals": Variant(key=str.upper),
    "header in title case": Variant(key=str.title),
    "spaces in the header": Variant(key=" {} ".format),
    "no-break space in the header": Variant(key="{}\xa0".format, formats=(*DELIMITED, *JSON)),
    "header as a comment": Variant(content=lambda content: b"#" + content, formats=TEXT),
    "columns reversed": Variant(record=lambda row: dict(reversed(row.items()))),
    "another column": create_note_variant("x"),
    "an unnamed first column": Variant(record=lambda row: {"": 0} | row, formats=(*DELIMITED, *JSON)),
    "an empty column": create_note_variant("", formats=(*DELIMITED, *JSON)),
    "spaces around IDs": Variant(text=" {} ".format),
    "IDs padded with NUL bytes": Variant(text="{}\0".format),
    "an empty row": create_empty_row_variant(""),
    "a row of spaces": create_empty_row_variant("   "),
    "a row of separators": create_empty_row_variant("\t\t", formats=TEXT),
    "empty rows at the end": Variant(content=lambda content: content + b"\n\n\n", dropped={"empty row": 3}),
    "a title": create_preamble_variant("Export of 31 March"),
    "a title and a blank line": create_preamble_variant("Rating by user and item, with time; all rows", ""),
    "a title in cells": create_preamble_variant("Report\t\t\t", "\t\t\t"),
    "a title with a quote": create_preamble_variant('"Best of 12'),
    "comments": create_preamble_variant("# Exported: 2024-03-31", "# Rows: all"),
    "Excel's separator line": create_preamble_variant("sep=;"),
    "a blank line at the top": create_preamble_variant("", ""),
    "no header": Variant(has_header=False, formats=TEXT),
    "no header, a BOM and CRLF": Variant(
        has_header=False, formats=TEXT, content=lambda content: BOM + content.replace(b"\n", b"\r\n")
    ),
    "no header, and comments": create_preamble_variant("# Exported: 2024-03-31", "% from to", has_header=False),
    "no header, and a trailing separator": Variant(
        lines=lambda lines, sep: [line + sep for line in lines], has_header=False, formats=TEXT
    ),
    "a trailing separator": Variant(lines=lambda lines, sep: [line + sep for line in lines], formats=TEXT),
    "a trailing separator in the header": Variant(lines=lambda lines, sep: [lines[0] + sep, *lines[1:]], formats=TEXT),
    "a trailing separator in the rows": Variant(
        lines=lambda lines, sep: [lines[0], *(line + sep for line in lines[1:])], formats=TEXT
    ),
    "a space after each separator": Variant(
        lines=lambda lines, sep: [line.replace(sep, f"{sep} ") for line in lines], formats=TEXT
    ),
    "concatenated files": Variant(
        lines=lambda lines, _: [*lines[:3], "\ufeff" + lines[0], *lines[3:]],
        formats=TEXT,
        dropped={"repeated header": 1},
    ),
    "every cell quoted": Variant(quoting=csv.QUOTE_ALL, formats=QUOTABLE),
    "text quoted": Variant(quoting=csv.QUOTE_NONNUMERIC, formats=QUOTABLE),
    "quoted separators": create_note_variant("a, b; c\td | e", "f", formats=(*QUOTABLE, *JSON)),
    "quoted line breaks": create_note_variant("a\nb", "c\r\n\r\nd", "e", formats=(*QUOTABLE, *JSON)),
    "a line break in the header": Variant(record=lambda row: row | {"unit\nprice": 1}, formats=QUOTABLE),
    "doubled quotes": create_note_variant('"so" good', '12"'),
    "inches": create_note_variant('12"', 'a"b', quoting=None, formats=TEXT),
    "literal quotes": create_note_variant(
        '"so', '12"', '"Heroes"', '"a"b', quoting=None, formats=("tsv", "txt", "dat")
    ),
    "backslashes": create_note_variant("C:\\", "\\n"),
    "numbers with zeros": Variant(number="{:.2f}".format),
    "numbers with signs": Variant(number="{:+}".format),
    "numbers with exponents": Variant(number="{:.6E}".format),
    "decimal commas": Variant(number=lambda number: str(number).replace(".", ",")),
    "thousands commas": Variant(number="{:,}".format),
    "thousands points": Variant(number=format_european),
    "thousands spaces": Variant(number=lambda number: format_european(number).replace(".", "\u202f")),
    "seconds": Variant(time=lambda time: int(time.timestamp())),
    "seconds with a point": Variant(time=lambda time: time.timestamp()),
    "seconds with a comma": Variant(time=lambda time: f"{time.timestamp():.0f},0"),
    "milliseconds": Variant(time=lambda time: int(time.timestamp()) * 1000),
    "microseconds": Variant(time=lambda time: int(time.timestamp()) * 10**6),
    "no zone": create_time_variant("%Y-%m-%dT%H:%M:%S"),
    "a space for the T": create_time_variant("%Y-%m-%d %H:%M:%S"),
    "minutes": create_time_variant("%Y-%m-%d %H:%M"),
    "fractions of a second": create_time_variant("%Y-%m-%dT%H:%M:%S.%fZ"),
    "a zone ahead": create_time_variant("%Y-%m-%dT%H:%M:%S+05:30", 5.5),
    "a zone behind": create_time_variant("%Y-%m-%d %H:%M:%S %z", -8),
    "a zone in hours": create_time_variant("%Y-%m-%d %H:%M:%S+02", 2),
    "UTC": create_time_variant("%Y-%m-%d %H:%M:%S UTC"),
    "zones that vary": Variant(
        time=lambda time: time.astimezone(datetime.timezone(datetime.timedelta(hours=time.day % 3))).isoformat()
    ),
    "basic ISO": create_time_variant("%Y%m%dT%H%M%SZ"),
    "digits only": create_time_variant("%Y%m%d%H%M%S"),
    "slashes": create_time_variant("%Y/%m/%d %H:%M"),
    "day first": create_time_variant("%d/%m/%Y %H:%M"),
    "month first": create_time_variant("%m/%d/%Y %I:%M:%S\u202f%p"),
    "dots": create_time_variant("%d.%m.%Y %H:%M"),
    "month names": create_time_variant("%d %b %Y %H:%M"),
    "IDs as numbers": Variant(text=lambda text: int(text) if text.isdigit() and text[0] != "0" else text, formats=JSON),
    "numbers as text": Variant(number=str, formats=JSON),
    "escapes": Variant(lines=lambda lines, _: [json.dumps(json.loads(line)) for line in lines], formats=JSON),
    "no spaces": create_replacement_variant(b'": ', b'":', formats=JSON),
    "nested objects": create_note_variant({"user": 1, "time": [2]}, None, [1.5], formats=JSON),
}


def read_validated_rows(directory, table, name, content, settings):
    (directory / name).write_bytes(content)
    data = DataConfig.model_construct(
        **{table: getattr(build_data_config(table, settings), table)}, root=str(directory)
    )
    batches = [batch for source in find_sources(data) for batch in read_validated_batches(source)]
    rows = [row for batch in batches for row in batch.rows.to_pylist()]
    rows = [{key: cell for key, cell in row.items() if key not in ("position", "split")} for row in rows]
    return rows, sum((batch.dropped for batch in batches), Counter())


def build_data_config(table, settings):
    return DataConfig.model_validate(
        dict.fromkeys(["interactions", "follows", "triples"], "unread") | {table: settings}
    )


def test_plain_csv_gives_the_generated_rows(tmp_path):
    assert read_validated_rows(tmp_path, "interactions", *Variant().serialize_table("interactions", "csv"))[0] == [
        {key: row[key] for key in ("user", "item", "rating")}
        | {"weight": row["plays"], "time": row["time"].timestamp() * 1e6}
        for row in TABLES["interactions"]
    ]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("table", TABLES)
def test_variants_give_the_same_rows_and_count_dropped_ones(tmp_path, table, suffix):
    expected, _ = read_validated_rows(tmp_path, table, *Variant().serialize_table(table, "csv"))
    files = set()
    for label, variant in {"clean": Variant(), **VARIANTS}.items():
        is_valid_id = table == "leaders" and label in ("concatenated files", "a row of separators")
        if suffix not in variant.formats or is_valid_id:
            continue
        name, content, settings = variant.serialize_table(table, suffix)
        if (name, content) not in files:
            files.add((name, content))
            assert read_validated_rows(tmp_path, table, name, content, settings) == (expected, variant.dropped), label
    assert len(files) > (40 if table == "interactions" else 20)


def test_mixed_variants_give_a_byte_identical_dataset(tmp_path_factory):
    def build_files(variants, suffixes):
        saved = {
            table: variant.serialize_table(table, suffix)
            for table, variant, suffix in zip(TABLES, variants, suffixes, strict=True)
        }
        files = {name: content for name, content, _ in saved.values()}
        dataset = build_dataset_from_files(
            tmp_path_factory.mktemp("mixed"), files, **{table: settings for table, (_, _, settings) in saved.items()}
        )
        stored = {name: Path(dataset.directory, name).read_bytes() for name in dataset.manifest.files}
        return stored, dataset.manifest

    clean, _ = build_files([Variant()] * len(TABLES), ["csv"] * len(TABLES))
    side = [
        "milliseconds",
        "BOM and CRLF",
        "literal quotes",
        "quoted line breaks",
        "no header",
        "IDs as numbers",
        "gzip",
    ]
    side_formats = ["dat", "csv", "tsv", "semicolons.csv", "txt", "jsonl", "tsv"]
    for label, suffix in {"thousands points": "semicolons.csv", "IDs as numbers": "jsonl", "comments": "dat"}.items():
        stored, manifest = build_files([VARIANTS[name] for name in (label, *side)], [suffix, *side_formats])
        assert stored == clean, label
    report = manifest.tables["interactions"]
    assert (report.rows_read, report.dropped) == (len(TABLES["interactions"]) + 2, {"above the table": 2})
