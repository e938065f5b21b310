"""Opens input files as bytes, lines or Parquet, and reports read failures as `UserError`."""

import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.filesystems import FileSystems

from configs.errors import UserError

MAX_LINE_BYTES = 1 << 24
LONG_LINE_MESSAGE = f"has a line over {MAX_LINE_BYTES >> 20} MB"
ENCODING_HINT = "Set the table's `encoding`, such as cp1252 or utf-16, or save it as UTF-8."
QUOTE_HINT = "If the file's quotes are literal characters, set the table's `quoted: false`."


class Lines(NamedTuple):
    """A block of lines and their 1-based line numbers."""

    text: pa.Array
    line_numbers: np.ndarray

    def select_lines(self, mask: np.ndarray) -> Lines:
        """Return the lines for which `mask` is true."""
        return Lines(self.text.filter(mask), self.line_numbers[mask])

    def skip_lines(self, line_count: int) -> Lines:
        """Return the lines that are not among the first `line_count` of the file."""
        return self.select_lines(self.line_numbers > line_count)


@contextmanager
def open_bytes(path: str) -> Iterator[Any]:
    """Open a binary stream, which is decompressed if `path` ends in `.gz`.

    Raises:
        UserError: If opening the file fails, or reading or decoding it fails inside the block.
    """
    try:
        with FileSystems.open(path, compression_type=CompressionTypes.UNCOMPRESSED) as file:
            yield pa.input_stream(file, compression="gzip") if path.lower().endswith(".gz") else file
    except IsADirectoryError:
        raise UserError(f"{path} is a directory. Select its files with a pattern, as in {path}/*.parquet.") from None
    except (UnicodeError, OSError, zlib.error, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise UserError(f"{path} is not text in the table's encoding ({error}). {ENCODING_HINT}") from None
        if "straddl" in str(error):  # Arrow's message for a row that straddles two block boundaries.
            raise UserError(f"{path} {LONG_LINE_MESSAGE}, or a quote that never closes. {QUOTE_HINT}") from None
        raise UserError(
            f"{path} cannot be read: {error}. Check that the file is complete and that its extension is correct."
        ) from None


@contextmanager
def open_parquet(path: str) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file, which may be gzipped."""
    with open_bytes(path) as stream, ExitStack() as stack:
        if not stream.seekable():  # Parquet's metadata is at the end of the file.
            decompressed = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, decompressed)
            stream = decompressed
        yield pq.ParquetFile(stream)


def read_lines(path: str, encoding: str, block_size: int, required_text: str = "") -> Iterator[Lines]:
    """Yield blocks of complete lines, without byte-order marks.

    Args:
        path: The path or URL of the file.
        encoding: The name of its codec.
        block_size: The number of characters after which a block ends at the next line break.
        required_text: Blocks that do not contain this text are skipped.
    """
    first_line = 1
    with open_bytes(path) as stream:
        text = io.TextIOWrapper(stream, encoding)
        while block := text.read(block_size):
            block = (block + text.readline(MAX_LINE_BYTES + 1)).removesuffix("\n")
            last_line = first_line + block.count("\n")
            if len(block) - block.rfind("\n") - 1 > MAX_LINE_BYTES:
                raise UserError(f"{path} {LONG_LINE_MESSAGE}, at row {last_line}. Put each row on its own line.")
            if required_text in block:
                lines = pc.utf8_ltrim(pc.split_pattern(pa.array([block]), "\n").flatten(), "\ufeff")
                yield Lines(lines, np.arange(first_line, last_line + 1))
            first_line = last_line + 1
