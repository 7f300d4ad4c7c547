"""Reads CSV and TSV files."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, BinaryIO

from distpack.corpus.blocks import (
    MAX_RECORD_BYTES,
    MISSING_FIELD_REMEDY,
    RECORD_TOO_LARGE_MESSAGE,
    Block,
    InvalidFileError,
    add_read_fractions,
    format_missing_field_message,
    open_stream,
)
from distpack.corpus.input_splits import FileRange
from distpack.corpus.json_files import build_blocks
from distpack.errors import InvalidRecordError
from distpack.runtime.progress import format_count

_HEADER_SEARCH_LINE_COUNT = 20  # spreadsheet exports can have title lines above the header
_QUOTING_SEARCH_CHARACTERS = 4 << 20
_QUOTED_CELL_PATTERN = re.compile(r'"(?:[^"]|"")*+"')
# The last cell may be incomplete, because the pattern is applied to a part of the file.
_QUOTED_COLUMN_PATTERN = re.compile(
    r'(?:(?:"(?:[^"]|"")*+"|[^"\r\n]*+)(?:[\r\n]|\Z))*+(?:"(?:[^"]|"")*+)?'
)
_QUOTED_TEXT_PATTERN = re.compile(r'(?:[^"]++|"")*+')

# The cells of a row, or None if it is too large, and the index of its first line.
type _Row = tuple[list[str] | None, int]


def _iter_text_lines(stream: BinaryIO) -> Iterator[str]:
    """Return the lines of a UTF-8 stream, with their terminators. An oversized one is in parts."""
    text_stream = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
    return iter(partial(text_stream.readline, MAX_RECORD_BYTES + 1), "")


def _read_lines(lines: Iterator[str], character_limit: int) -> tuple[list[str], Iterator[str]]:
    """Return the lines up to `character_limit` or to an oversized line, and the remaining ones."""
    head: list[str] = []
    for line in lines:
        if len(line) > MAX_RECORD_BYTES:
            return head, chain([line], lines)
        head.append(line)
        character_limit -= len(line)
        if character_limit <= 0:
            break
    return head, lines


def _split_line(line: str, delimiter: str) -> list[str]:
    rows = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(rows, [])]


def _find_table_start(lines: list[str], delimiter: str, column_count: int) -> int | None:
    """Return the index of the first of `lines` that is a row of a table, and not a title."""
    for line_index, line in enumerate(lines):
        cells = [] if line.startswith(("sep=", "# ")) else _split_line(line, delimiter)
        # With one column, only a blank line distinguishes a title from a row.
        is_single_cell_row = column_count == 1 and any(cells) and bool(lines[-1].strip())
        if is_single_cell_row or (len(cells) >= column_count and any(cells[1:])):
            return line_index
    return None


def _find_header(
    lines: list[str], fields: tuple[str, ...], default_delimiter: str
) -> tuple[int, str, list[str]]:
    """Return the index, delimiter and column names of the first line that has one of `fields`."""
    fields_by_casefold = {field.casefold(): field for field in fields}
    for line_index, line in enumerate(lines):
        for delimiter in (default_delimiter, ",", ";", "\t", "|"):
            names = _split_line(line, delimiter)
            if not set(names) & set(fields):
                names = [fields_by_casefold.get(name.casefold(), name) for name in names]
            if not set(names) & set(fields):
                continue
            start_index = _find_table_start(lines[:line_index], delimiter, len(names))
            if start_index is not None:
                remedy = (
                    f"{MISSING_FIELD_REMEDY}, or, if line {line_index + 1} is the header, "
                    "delete the lines above it"
                )
                names = _split_line(lines[start_index], delimiter)
                cause = format_missing_field_message(fields[0], names, remedy)
                raise InvalidFileError(cause, start_index)
            for field in fields:
                if names.count(field) > 1:
                    cause = f"more than one column is named {field!r}. Rename all but one"
                    raise InvalidFileError(cause, line_index)
            return line_index, delimiter, names
    names = next(csv.reader(lines[:1], delimiter=default_delimiter))
    raise InvalidFileError(format_missing_field_message(fields[0], names), 0)


def _has_literal_quotes(lines: list[str], column_count: int) -> bool:
    """Return whether TSV `lines` are complete rows with quotes that no quoting writer produces."""
    if column_count == 1:
        return not _QUOTED_COLUMN_PATTERN.fullmatch("".join(lines))
    rows = [line.rstrip("\r\n").split("\t") for line in lines if line.strip()]
    if any(len(cells) != column_count for cells in rows):
        return False
    return any(
        '"' in cell and not _QUOTED_CELL_PATTERN.fullmatch(cell) for cells in rows for cell in cells
    )


def _skip_row(line: str, lines: Iterator[str], dialect: Any, is_quoted: bool) -> int:
    """Consume a row from `line` on, without storing it, and return the number of its lines.

    `is_quoted` is whether `line` starts inside a quoted cell.
    """
    delimiter, padding = dialect.delimiter, " " * dialect.skipinitialspace
    opening_pattern = re.compile(re.escape(delimiter) + (' *"' if padding else '"'))
    has_quoting = dialect.quoting != csv.QUOTE_NONE
    line_count, remainder = 0, "" if is_quoted else delimiter
    for part in chain([line], lines):
        text, offset = remainder + part, 0
        while has_quoting:
            match = (_QUOTED_TEXT_PATTERN if is_quoted else opening_pattern).search(text, offset)
            if not match:
                break
            offset = match.end()
            if is_quoted:
                if offset >= len(text) - 1:  # a final quote may be the first of a pair
                    break
                if text[offset + 1] not in (delimiter, "\r", "\n"):
                    raise csv.Error(f"{delimiter!r} expected after '\"'")
            is_quoted = not is_quoted
        if text.endswith(("\r", "\n")):
            line_count += 1
            if not is_quoted:
                return line_count
        remainder = text[offset:] if is_quoted else text.rstrip(padding)[-1:]
    if is_quoted and not remainder:
        raise csv.Error("unexpected end of data")
    return line_count


def _iter_rows(
    lines: Iterator[str], line_index: int, delimiter: str, **dialect: Any
) -> Iterator[_Row]:
    """Yield the rows of `lines`, the first of which has the index `line_index`."""
    line_count = character_count = 0  # of the current row

    def count_line(line: str) -> str:
        nonlocal line_count, character_count
        character_count += len(line)
        if character_count > MAX_RECORD_BYTES:
            line_count += _skip_row(line, lines, reader.dialect, is_quoted=line_count > 0)
            raise InvalidRecordError(RECORD_TOO_LARGE_MESSAGE)
        line_count += 1
        return line

    reader = csv.reader(map(count_line, lines), delimiter=delimiter, strict=True, **dialect)
    while True:
        try:
            yield next(reader), line_index
        except StopIteration:
            return
        except InvalidRecordError:
            yield None, line_index
        except csv.Error as error:
            raise _build_quoting_error(error, line_index) from None
        line_index += line_count
        line_count = character_count = 0


def _build_quoting_error(error: csv.Error, line_index: int) -> InvalidFileError:
    cause = f"a quoted cell is malformed ({error}). Quote the cell and double its quotes"
    return InvalidFileError(cause, line_index)


def _iter_tsv_rows(lines: Iterator[str], line_index: int, column_count: int) -> Iterator[_Row]:
    """Yield rows as `_iter_rows` does. The lines from the first quote on decide the quoting."""
    for line in lines:
        if len(line) > MAX_RECORD_BYTES:
            yield None, line_index
            try:
                line_index += _skip_row(line, lines, csv.excel_tab, is_quoted=False)
            except csv.Error as error:
                raise _build_quoting_error(error, line_index) from None
        elif '"' not in line:
            yield line.rstrip("\r\n").split("\t"), line_index
            line_index += 1
        else:
            sample, remaining_lines = _read_lines(lines, _QUOTING_SEARCH_CHARACTERS)
            sample.insert(0, line)
            is_literal = _has_literal_quotes(sample, column_count)
            quoting = csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL
            yield from _iter_rows(chain(sample, remaining_lines), line_index, "\t", quoting=quoting)


def _iter_csv_records(
    lines: Iterator[str], fields: tuple[str, ...], default_delimiter: str
) -> Iterator[tuple[Any, int, int]]:
    head, unread_lines = _read_lines(islice(lines, _HEADER_SEARCH_LINE_COUNT), MAX_RECORD_BYTES)
    if not "".join(head).strip():
        if next(unread_lines, ""):
            raise InvalidFileError(RECORD_TOO_LARGE_MESSAGE, len(head))
        return
    header_index, delimiter, names = _find_header(head, fields, default_delimiter)
    lines = chain(head[header_index + 1 :], unread_lines, lines)
    header = head[header_index]
    if header.count(f"{delimiter} ") == header.count(delimiter) > 0:  # as in `id, text`
        rows = _iter_rows(lines, header_index + 1, delimiter, skipinitialspace=True)
    elif delimiter == default_delimiter == "\t" and '"' not in header:
        rows = _iter_tsv_rows(lines, header_index + 1, len(names))
    else:
        rows = _iter_rows(lines, header_index + 1, delimiter)
    for cells, line_index in rows:
        if cells is None:
            yield InvalidRecordError(RECORD_TOO_LARGE_MESSAGE), line_index, 0
            continue
        if not any(map(str.strip, cells)):
            continue
        record: Any = dict(zip(names, cells))
        if len(cells) < len(names) or any(cells[len(names) :]):
            record = InvalidRecordError(
                f"the row has {format_count(len(cells), 'cell')} and the header has {len(names)}: "
                f"{cells!r:.200}. Quote cells that contain {delimiter!r} or a line break"
            )
        yield record, line_index, sum(map(len, cells))


def read_csv(file_range: FileRange, fields: tuple[str, ...]) -> Iterator[Block]:
    csv.field_size_limit(1 << 30)  # `_iter_rows` limits the size of a whole row
    with open_stream(file_range.file) as (stream, get_stored_offset):
        default_delimiter = "\t" if file_range.file.format == "tsv" else ","
        records = _iter_csv_records(_iter_text_lines(stream), fields, default_delimiter)
        yield from add_read_fractions(build_blocks(records, fields), file_range, get_stored_offset)
