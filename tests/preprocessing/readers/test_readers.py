"""Types, limits and bad input. Common file formats are tested in `test_file_formats.py`."""

import csv
import datetime
import decimal
import gzip
import io
import json
import struct
import tempfile
import uuid
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from configs.errors import UserError
from configs.loading import load_config
from preprocessing.parsing.timestamps import TimestampParser
from preprocessing.readers import batches, format_detection
from preprocessing.readers.item_content import read_images
from preprocessing.readers.row_validation import read_validated_batches
from preprocessing.readers.sources import choose_split_kind, find_sources
from tests.support.helpers import write_config

ROWS = [("007", "NA", 4.5), ("7", "é", 3.0), ("ann", "null", 1.0)]
CLEAN = "user,item,rating\n007,NA,4.5\n7,é,3\nann,null,1\n"
JSON_LINES = """{"user":"007","item":"NA","rating":4.5}

{"item":"é","user":7,"rating":3,"x":[{}]}
{"user":"ann","item":"null","rating":"1","x":2}"""


def to_parquet(table: pa.Table) -> bytes:
    buffer = io.BytesIO()
    pq.write_table(table, buffer)
    return buffer.getvalue()


PARQUET = to_parquet(pa.table(list(zip(*ROWS, strict=True)), names=["user", "item", "rating"]))


def read_rows(directory, name, content, **settings):
    data = load_config(str(write_config(directory, {name: content}, interactions={"path": name, **settings}))).data
    batches = [batch for source in find_sources(data) for batch in read_validated_batches(source)]
    tables = [batch.rows.drop(["position", "split"]) for batch in batches if batch.name == "interactions"]
    rows = [row for table in tables for row in table.to_pylist()]
    return [tuple(row.values()) for row in rows], sum((batch.dropped for batch in batches), Counter())


VARIANTS = {
    "tabs-named.csv": CLEAN.replace(",", "\t"),
    "aligned.txt": CLEAN.replace(",", "   ").replace("\n", " \n "),
    "pipes.txt": CLEAN.replace(",", "|"),
    "lines.jsonl": JSON_LINES,
    "table.parquet": PARQUET,
    "table.parquet.gz": gzip.compress(PARQUET),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_give_the_expected_rows(tmp_path, name):
    assert read_rows(tmp_path, name, VARIANTS[name])[0] == ROWS


def test_undetectable_separator_requires_the_setting(tmp_path):
    with pytest.raises(UserError, match=r"commas and semicolons both match.*`separator`"):
        read_rows(tmp_path, "a.csv", "a;1,5\nb;2,5\n", columns=["user", "item"])
    assert read_rows(tmp_path, "a.csv", "a;1,5\n", columns=["user", "item"], separator=";")[0] == [("a", "1,5")]
    assert read_rows(tmp_path, "a.csv", CLEAN.replace(",", "§"), separator="§")[0] == ROWS
    assert read_rows(tmp_path, "a.csv", CLEAN.replace(",", "\t"), separator=r"\t")[0] == ROWS


@pytest.mark.parametrize(
    ("early", "late", "count"),
    [("plain", '"a\nb"', 1), ('"Heroes"', '"so good\nb\ty\t\nc\tz\t12"', 3)],
    ids=["quoted", "literal"],
)
def test_quotes_after_the_sampled_rows_are_detected(tmp_path, monkeypatch, early, late, count):
    monkeypatch.setattr(batches, "BLOCK_BYTES", 4096)
    rows, dropped = read_rows(tmp_path, "a.tsv", "user\titem\tnote\n" + f"a\tx\t{early}\n" * 1500 + f"a\tx\t{late}\n")
    assert (len(rows), dropped) == (1500 + count, {})


def test_json_key_absent_from_the_first_rows_is_never_ignored(tmp_path, monkeypatch):
    content = '{"user": "a", "item": "x"}\n' * 1500 + '{"user": "b", "item": "y", "rating": 4}'
    assert read_rows(tmp_path, "a.jsonl", content)[0][-1] == ("b", "y", 4)
    monkeypatch.setattr(format_detection, "KEY_SEARCH_CHARACTERS", 4096)
    with pytest.raises(UserError, match=r"'rating' first appears after row.*data\.interactions\.rating"):
        read_rows(tmp_path, "a.jsonl", content)
    assert read_rows(tmp_path, "a.jsonl", content, rating="rating")[0][-1] == ("b", "y", 4)


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.jsonl"])
@pytest.mark.parametrize(("size", "message"), [(1 << 20, "row 3, column 'text'.*over 1 MB"), (1 << 25, "over 16 MB")])
def test_oversized_cells_and_lines_are_rejected(tmp_path, name, size, message):
    rows = [("user", "item", "text"), ("a", "x", "short"), ("b", "y", "w" * (size + 1))]
    write = {"a.csv": ",".join, "a.txt": " ".join, "a.jsonl": lambda row: json.dumps(dict(zip(rows[0], row)))}  # noqa: B905
    with pytest.raises(UserError, match=message):
        read_rows(tmp_path, name, "\n".join(map(write[name], rows)))


@pytest.mark.parametrize("side", [9_000, 10_000, 20_000])
def test_oversized_image_is_reported_without_decoding(tmp_path, recwarn, side):
    image = io.BytesIO()
    Image.new("1", (1, 1)).save(image, "BMP")
    (tmp_path / "a.bmp").write_bytes(image.getvalue()[:18] + struct.pack("<ii", side, side) + image.getvalue()[26:])
    assert read_images([f"{tmp_path}/a.bmp"])[2] == {f"{tmp_path}/a.bmp: over 64 MB or 64 megapixels": 1}
    assert not recwarn


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("separator", [",", "::"])
def test_other_encodings_require_the_setting(tmp_path, encoding, separator):
    content = CLEAN.replace(",", separator).encode(encoding)
    with pytest.raises(UserError, match="`encoding`"):
        read_rows(tmp_path, "a.csv", content)
    assert read_rows(tmp_path, "a.csv", content, encoding=encoding)[0] == ROWS


def test_numeric_ids_match_their_text(tmp_path):
    table = pa.table({"user": [7, 2**62 + 1], "item": [12345678901234.0, None]})
    assert read_rows(tmp_path, "a.parquet", to_parquet(table)) == ([("7", "12345678901234")], {"no item": 1})
    line = '{"user": 123456789012345678901, "item": 7.0}'
    assert read_rows(tmp_path, "a.jsonl", line)[0] == [("123456789012345678901", "7")]


@pytest.mark.parametrize(
    ("column", "text"),
    [
        (pa.array([decimal.Decimal("7.00")]), "7"),
        (pa.array([7], pa.uint8()), "7"),
        (pa.array(["007"]).dictionary_encode(), "007"),
        (pa.array(["007"], pa.large_string()), "007"),
        (pa.array([b"007"]), "007"),
        (pa.array([uuid.UUID(int=10).bytes], pa.uuid()), "00000000-0000-0000-0000-00000000000a"),
    ],
)
def test_parquet_types(tmp_path, column, text):
    time = pa.array([1_700_000_000_123_456_789], pa.timestamp("ns", "Asia/Tokyo"))
    table = pa.table({"user": column, "item": ["x"], "time": time, "wait": pa.array([1], pa.duration("ns"))})
    assert read_rows(tmp_path, "a.parquet", to_parquet(table))[0] == [(text, "x", 1_700_000_000_123_456)]


def test_the_last_cell_may_end_in_a_line_break(tmp_path):
    assert read_rows(tmp_path, "a.csv", 'user,item,note\na,x,"Good, cheap\n"\n')[0] == [("a", "x")]


def test_count_column_is_not_matched_to_the_field_it_counts(tmp_path):
    assert read_rows(tmp_path, "a.csv", "# user,item,#rating\na,x,120\n")[0] == [("a", "x")]


def test_nested_lists_are_flattened_to_categories(tmp_path):
    files = {"a.csv": "user,item\na,x\n", "i.jsonl": '{"item": "x", "category": [["Music", "Strings"], ["Sale"]]}'}
    data = load_config(str(write_config(tmp_path, files, interactions="a.csv", items="i.jsonl"))).data
    assert next(read_validated_batches(find_sources(data)[1])).rows["category"].to_pylist() == ["Music\nStrings\nSale"]


def test_unmapped_parquet_timestamp_is_rejected(tmp_path):
    table = pa.table({"user": ["a"], "item": ["x"], "x": pa.array([10**18 + 1], pa.timestamp("ns", "Asia/Tokyo"))})
    data = load_config(str(write_config(tmp_path, {"a.parquet": to_parquet(table)}, interactions="a.parquet"))).data
    with pytest.raises(UserError, match="time: x"):
        choose_split_kind(data, find_sources(data))


def test_dropped_rows_are_counted(tmp_path):
    rows, dropped = read_rows(tmp_path, "a.csv", "user,item\na,x\n\n \n,y\nb,\nuser,item\n")
    assert rows == [("a", "x")]
    assert dropped == {"empty row": 2, "no user": 1, "no item": 1, "repeated header": 1}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "usr,item\na,x\n", r"a.csv has no column 'user'. Did you mean 'usr'\? .*data.interactions.user"),
        ("a.csv", "a,x\nb,y\n", "no header"),
        ("a.csv", "user,item,item\na,x,y\n", "2 columns named 'item'"),
        ("a.csv", "Title\nuser,item,rating\na,x,1\n\n \nb,y,good\n", "a.csv, row 6, column 'rating': 'good'"),
        ("a.txt", "user item rating\na x 1\n\nb y inf\n", "row 4, column 'rating'"),
        ("a.csv", "user;item;rating\na;x;1,234\n", "`decimal`"),
        ("a.csv", "user,item,label\na,x,2\n", "row 2, column 'label'"),
        ("a.csv", "user,item,time\na,x,2024-01-01\nb,y,soon\n", "row 3, column 'time': 'soon' is not a time"),
        ("a.csv", "user,item,time\na,x,01/02/2024\n", "`date_order`"),
        ("a.csv", "user,item,time\na,x,13/02/2024\nb,y,02/13/2024\n", "row 3.*date order"),
        ("a.csv", "user,item\na,x\nb,y,z\n", "row 3: 3 cells where 2"),
        ("a.txt", "user item\na x\nb y z\n", "row 3: 3 cells where 2"),
        ("a.csv", 'user,item,note\na,x,"open\nb,y,\nc,z,\n', "row 2: a quote opens a cell.*`quoted: false`"),
        ("a.csv", 'user,item,note\na,x,"so good\nb,y,5" disc\n', "row 2: a quote opens a cell"),
        ("a.csv", 'user,item,note\nd,w,","\na,x,"open\nb,y,', "row 3: a quote opens and never closes"),
        ("a.tsv", '"user"\t"item"\n"a"\t"x"\n"b"\t"y', "row 3: a quote opens a cell"),
        ("a.csv", 'user,item\na,"x\ny"\n', "line break"),
        ("a.csv", "user;item;rating\na;x;1.500\n", "row 2.*`decimal`"),
        ("a.csv", "user,item,rating\na,1,4\nb,2,5\nTotal,3,9\n", "row 4: this row holds the totals"),
        ("a.csv", "user,item,time\na,x,20240231\n", "row 2.*is not a time"),
        ("a.csv", "user,item\na,x\n".encode("utf-16-le"), "`encoding`"),
        ("a.xlsx", b"PK\3\4", "Save it as CSV"),
        ("a.jsonl", '{"user": "a", "item": "x", "rating": Infinity}', "row 1, column 'rating': 'Infinity'"),
        ("a.jsonl", '{"user": "a", "item": ["x"]}', "row 1, column 'item'.*a list"),
        ("a.parquet", to_parquet(pa.table({"user": [b"\xff"], "item": ["x"]})), "column 'user'.*type binary"),
        ("a.parquet", to_parquet(pa.table({"user": ["a"], "item": ["x"], "time": [datetime.time(9)]})), "not a time"),
        ("a.csv", " \n", "is empty"),
        ("a.jsonl", '[{"user": "a", "item": "x"}]', "row 1: not a JSON object"),
        ("a.jsonl", '{"user": "a", "item": "x"}\n' * 1500 + '{"user": "a", "item": }', "row 1501"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "cannot be read"),
        ("a.parquet", CLEAN, "cannot be read"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_invalid_input_is_reported_with_its_location(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read_rows(tmp_path, name, content)


@pytest.mark.parametrize("separator", [",", " "])
def test_rows_and_row_numbers_are_independent_of_block_boundaries(tmp_path, monkeypatch, separator):
    monkeypatch.setattr(batches, "BLOCK_BYTES", 64)
    content = "user,item,rating\n" + "".join(f"u{row},i{row},{row}\n \n" for row in range(100))
    rows, dropped = read_rows(tmp_path, "a.txt", content.replace(",", separator))
    assert (rows, dropped) == ([(f"u{row}", f"i{row}", row) for row in range(100)], {"empty row": 100})
    with pytest.raises(UserError, match="row 202,"):
        read_rows(tmp_path, "a.txt", (content + "u,i,bad\n").replace(",", separator))


IDS = st.text('ab7 0,;"\\é日\t|', min_size=1, max_size=6).filter(lambda text: text == text.strip())


@given(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=8), st.sampled_from([",", ";", "\t", "jsonl", "parquet"]))
def test_arbitrary_ids_round_trip(rows, file_format):
    records = [{"user": user, "item": item} for user, item in rows]
    if file_format == "parquet":
        name, content = "a.parquet", to_parquet(pa.Table.from_pylist(records))
    elif file_format == "jsonl":
        name, content = "a.jsonl", "\n".join(map(json.dumps, records))
    else:
        text = io.StringIO()
        csv.writer(text, delimiter=file_format).writerows([("user", "item"), *rows])
        name, content = "a.csv", text.getvalue()
    with tempfile.TemporaryDirectory() as directory:
        assert read_rows(Path(directory), name, content)[0] == rows


EXPECTED_SECONDS = datetime.datetime(2024, 3, 15, 18, 30, tzinfo=datetime.UTC).timestamp()


@pytest.mark.parametrize(
    "value",
    [
        "2024-03-15T18:30:00Z",
        "2024-03-15 18:30",
        "2024-03-15T20:30:00.000+02:00",
        "2024-03-15 13:30:00 -0500",
        "2024-03-15 18:30:00 UTC",
        "2024/3/15 18:30:00",
        "15/03/2024 18:30",
        "3/15/2024 6:30:00 PM",
        "15.03.24 18:30",
        "15 Mar 2024 18:30",
        "March 15, 2024, 6:30 pm",
        "Fri, 15 Mar 2024 18:30:00 GMT",
        "20240315183000",
        str(int(EXPECTED_SECONDS)),
        f"{EXPECTED_SECONDS:.1f}",
        str(int(EXPECTED_SECONDS * 1e3)),
        str(int(EXPECTED_SECONDS * 1e9)),
        datetime.datetime(2024, 3, 15, 18, 30),
        int(EXPECTED_SECONDS),
    ],
)
def test_timestamp_formats(value):
    assert TimestampParser(None)(pa.array([value, None]))[0] == EXPECTED_SECONDS * 1e6


def test_date_order_resolves_an_ambiguous_date():
    day_first, month_first = (
        TimestampParser(order)(pa.array(["01/02/2024"]))[0] for order in ("day_first", "month_first")
    )
    assert day_first - month_first == 30 * 86_400e6


@pytest.mark.parametrize(
    ("column", "value", "is_rejected"),
    [
        ("createdAt", "1", True),
        ("unixReviewTime", "1", True),
        ("x", "2024-01-31", True),
        ("x", "1700000000", True),
        ("sentiment", "2024", False),
        ("x", "May", False),
    ],
)
def test_unmapped_time_column_is_rejected(tmp_path, column, value, is_rejected):
    config = str(write_config(tmp_path, {"a.csv": f"user,item,{column}\na,x,{value}\n"}, interactions="a.csv"))

    def choose_kind(*overrides):
        data = load_config(config, overrides).data
        return choose_split_kind(data, find_sources(data))

    assert choose_kind("data.split.kind=random") == "random"
    assert choose_kind(f"data.interactions.time={column}") == "time"
    if is_rejected:
        with pytest.raises(UserError, match=f"time: {column}"):
            choose_kind()
    else:
        assert choose_kind() == "random"
