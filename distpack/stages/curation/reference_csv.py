"""Reads the rows of a CSV or TSV reference file, which may have no header to name its delimiter."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from typing import Any

from distpack import storage
from distpack.corpus.blocks import READ_ERRORS, InvalidFileError, open_stream
from distpack.corpus.input_splits import InputFile
from distpack.errors import DistpackError

_MIN_REGULAR_FRACTION = 0.9
_DECODE_ERRORS: tuple[Any, ...] = (InvalidFileError, *READ_ERRORS)


def _read_text(file: InputFile) -> str:
    try:
        with open_stream(file) as (stream, _):
            return stream.read().decode("utf-8-sig")
    except _DECODE_ERRORS as error:
        cause = error.cause if isinstance(error, InvalidFileError) else f"{error}. Save it as UTF-8"
        raise DistpackError(f"{storage.redact_uri(file.location)}: {cause}.") from None


def _iter_parses(text: str, default_delimiter: str) -> Iterator[list[list[str]]]:
    """Yield the rows of `text` under each candidate dialect, in order of preference."""
    csv.field_size_limit(1 << 30)
    for delimiter in dict.fromkeys([default_delimiter, *",;\t|"]):
        lines = io.StringIO(text, newline="")
        try:
            yield list(csv.reader(lines, delimiter=delimiter, strict=True))
        except csv.Error:
            lines.seek(0)
            quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
            yield list(csv.reader(lines, delimiter=delimiter, quoting=quoting))


def _get_regular_fraction(rows: list[list[str]]) -> float:
    """Return the largest fraction of non-empty rows that have the same cell count above 1."""
    row_counts = Counter(len(row) for row in rows if row)
    counts = [count for cell_count, count in row_counts.items() if cell_count > 1]
    return max(counts) / row_counts.total() if counts else 0


def read_reference_rows(file: InputFile) -> list[list[str]]:
    """Return every row, including a header, under the dialect that gives the most regular table.

    If none gives a table, the delimiters may be unquoted punctuation in one column, so each row
    also has the concatenation of its cells.
    """
    default_delimiter = "\t" if file.format == "tsv" else ","
    parses = _iter_parses(_read_text(file), default_delimiter)
    default_rows = best_rows = next(parses)
    while _get_regular_fraction(best_rows) < 1 and (rows := next(parses, None)):
        best_rows = max(best_rows, rows, key=_get_regular_fraction)
    if _get_regular_fraction(best_rows) >= _MIN_REGULAR_FRACTION:
        return best_rows
    return [[*row, default_delimiter.join(row)] if len(row) > 1 else row for row in default_rows]
