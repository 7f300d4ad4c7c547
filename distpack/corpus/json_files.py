"""Reads JSON Lines, JSON arrays, and JSON objects that span several lines."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain, islice
from operator import attrgetter, methodcaller
from typing import Any, BinaryIO

import msgspec

from distpack.corpus.blocks import (
    ALL_FIELDS,
    BLOCK_BYTES,
    FLAT_TEXT_BLOCK_FACTOR,
    MAX_RECORD_BYTES,
    MISSING,
    READ_ERRORS,
    RECORD_TOO_LARGE_MESSAGE,
    UTF16_MESSAGE,
    Block,
    InvalidFileError,
    add_read_fractions,
    format_invalid_utf8_message,
    get_field,
    open_stream,
)
from distpack.corpus.flat_text import extract_json_columns
from distpack.corpus.input_splits import FileRange, InputFile
from distpack.corpus.wrapped_json import unwrap_records
from distpack.errors import InvalidRecordError

type _FieldGetter = Callable[[Any], Any]

_REJECTED_PREFIX_BYTES = 1024  # of an oversized line, for rejects.jsonl
_MAX_FIRST_LINE_BYTES = 4 << 20
_SHORT_LINE_BYTES = 256  # the parser's objects for a large block of such lines exceed the CPU cache
_NESTING_TOO_DEEP_MESSAGE = "the record is nested too deeply; up to 500 levels are safe. Flatten it"
_MULTILINE_JSON_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*(\[|\{[ \t]*[\r\n])")
_WHITESPACE_PATTERN = re.compile(r"[ \t\r\n]*")
# The parser states around a top-level array, as (state, next character): next state.
_STATE_TRANSITIONS = {
    ("top level", "["): "array start",
    ("array start", "]"): "top level",
    ("after item", "]"): "top level",
    ("after item", ","): "after comma",
}


def _format_invalid_json_message(error: ValueError) -> str:
    cause = (
        f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return f"not valid JSON ({cause}). Fix or remove it"


def parse_line(line: bytes) -> Any:
    """Return the complete record or an `InvalidRecordError`. Unlike msgspec, this accepts NaN."""
    try:
        return json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        return InvalidRecordError(format_invalid_utf8_message(error))
    except ValueError as error:
        is_utf16 = b"\0" in line[:2] and b"\0" in line[2:4]
        cause = UTF16_MESSAGE if is_utf16 else _format_invalid_json_message(error)
        return InvalidRecordError(cause)
    except RecursionError:
        return InvalidRecordError(_NESTING_TOO_DEEP_MESSAGE)


def _get_field_or_error(record: Any, field: str) -> Any:
    if isinstance(record, dict):
        return get_field(record, field)
    if isinstance(record, InvalidRecordError) or field == ALL_FIELDS:
        return record
    return InvalidRecordError('the record is not a JSON object. Write each one as {"text": ...}')


@cache
def _build_decoder(
    fields: tuple[str, ...], has_raw_text: bool = False
) -> tuple[msgspec.json.Decoder, list[_FieldGetter]]:
    """Return a decoder that skips all keys but `fields`, and a getter for each field.

    With `has_raw_text`, the first field is required, and is validated but not decoded.
    """
    if ALL_FIELDS in fields:
        return msgspec.json.Decoder(dict), [
            partial(get_field, field=field)
            if field == ALL_FIELDS or "." in field
            else methodcaller("get", field, MISSING)
            for field in fields
        ]
    keys = list(dict.fromkeys([*fields, *(field.split(".")[0] for field in fields)]))
    keys_by_attribute = {f"key{index}": key for index, key in enumerate(keys)}
    attributes: list[Any] = [(attribute, Any, MISSING) for attribute in keys_by_attribute]
    if has_raw_text:
        attributes[0] = "key0", msgspec.Raw
    struct_type = msgspec.defstruct("Record", attributes, rename=keys_by_attribute, gc=False)

    def build_getter(field: str) -> _FieldGetter:
        if "." not in field:
            return attrgetter(f"key{keys.index(field)}")

        def get_nested_field(record: Any) -> Any:
            items = zip(keys, msgspec.structs.astuple(record))
            return get_field({key: value for key, value in items if value is not MISSING}, field)

        return get_nested_field

    return msgspec.json.Decoder(struct_type), [build_getter(field) for field in fields]


def _parse_lines(
    lines: list[bytes], first_line_index: int, byte_count: int, fields: tuple[str, ...]
) -> Block:
    next_line_index = first_line_index + len(lines)
    line_indices: Any = range(first_line_index, next_line_index)
    try:
        decoder, getters = _build_decoder(fields)
        records = list(map(decoder.decode, lines))
        columns = [list(map(getter, records)) for getter in getters]
    except ValueError, RecursionError:
        line_indices = [
            line_index
            for line_index, line in enumerate(lines, first_line_index)
            if line.removeprefix(b"\xef\xbb\xbf").strip()
        ]
        records = [
            _parse_line_with_fallback(lines[line_index - first_line_index], fields)
            for line_index in line_indices
        ]
        columns = [[_get_field_or_error(record, field) for record in records] for field in fields]

    def get_raw_record(index: int) -> bytes:
        return lines[line_indices[index] - first_line_index]

    return Block(columns, line_indices, next_line_index, byte_count, get_raw_record)


def _parse_line_with_fallback(line: bytes, fields: tuple[str, ...]) -> Any:
    try:
        decoder, getters = _build_decoder(fields)
        record = decoder.decode(line)
        return {field: getter(record) for field, getter in zip(fields, getters)}
    except ValueError, RecursionError:
        return parse_line(line)


def _reject_oversized_line(prefix: bytes, line_index: int, fields: tuple[str, ...]) -> Block:
    columns = [[InvalidRecordError(RECORD_TOO_LARGE_MESSAGE)] for _ in fields]
    return Block(columns, [line_index], line_index + 1, len(prefix), lambda _: prefix)


def _unwrap_single_line(
    lines: list[bytes], stream: BinaryIO, fields: tuple[str, ...]
) -> list[Any] | None:
    """Return the records that the first line wraps, if the file has no other value."""
    if any(map(bytes.strip, lines[1:])) or stream.peek(1).strip():  # type: ignore[attr-defined]
        return None
    return unwrap_records(parse_line(lines[0]), fields)


def _build_unwrapped_blocks(
    records: list[Any], byte_count: int, fields: tuple[str, ...]
) -> Iterator[Block]:
    """The records have no line of their own, so errors give the position in the list."""

    def iter_records() -> Iterator[tuple[Any, int, int]]:
        for index, record in enumerate(records):
            yield record, index, byte_count // len(records)

    return (block._replace(position_unit="item") for block in build_blocks(iter_records(), fields))


def _parse_flat_text(data: bytes, first_line_index: int, fields: tuple[str, ...]) -> Block | None:
    if len(data) > MAX_RECORD_BYTES:
        return None
    if not (columns := extract_json_columns(data, *_build_decoder(fields, has_raw_text=True))):
        return None
    line_indices = range(first_line_index, first_line_index + len(columns[0]))
    block = Block(columns, line_indices, line_indices.stop, len(data), columns[0].__getitem__)
    if len(fields) == 1:  # no record can be rejected, so `data` need not be kept
        return block
    get_lines = cache(partial(data.split, b"\n"))
    return block._replace(get_raw_record=lambda index: get_lines()[index])


def _read_whole_lines(
    stream: BinaryIO, remaining_bytes: int, block_count: int
) -> tuple[bytes, Exception | None]:
    """Return about `block_count` blocks of lines, and the read error that follows them, if any."""
    parts: list[bytes] = []
    size, read_error = 0, None
    try:
        while size < min(remaining_bytes, (block_count - 1) * BLOCK_BYTES + 1) and (
            data := stream.read(min(BLOCK_BYTES, remaining_bytes - size))
        ):
            line_remainder = b"" if data.endswith(b"\n") else stream.readline(MAX_RECORD_BYTES)
            parts += data, line_remainder
            size += len(data) + len(line_remainder)
    except READ_ERRORS as error:
        if not parts:
            raise
        read_error = error
    return b"".join(parts), read_error


def _read_json_lines(
    stream: BinaryIO, file_range: FileRange, fields: tuple[str, ...], flat_text: bool
) -> Iterator[Block]:
    remaining_bytes = 1 << 62 if file_range.file.compression else file_range.end - file_range.start
    if file_range.start:
        stream.seek(file_range.start - 1)
        remaining_bytes -= len(stream.readline(remaining_bytes + 1)) - 1
    line_index = total_bytes = 0
    while True:
        has_long_lines = total_bytes > line_index * _SHORT_LINE_BYTES
        is_large = (
            flat_text and has_long_lines and total_bytes >= FLAT_TEXT_BLOCK_FACTOR * BLOCK_BYTES
        )
        block_count = FLAT_TEXT_BLOCK_FACTOR if is_large else 1
        data, read_error = _read_whole_lines(stream, remaining_bytes - total_bytes, block_count)
        if not data:
            return
        byte_count = len(data)
        block = _parse_flat_text(data, line_index, fields) if flat_text else None
        lines = [] if block else io.BytesIO(data).readlines()
        del data  # it may be as large as a record
        if block:
            yield block
            line_index = block.next_line_index
        elif len(lines[-1]) > MAX_RECORD_BYTES:
            lines[-1], is_complete = lines[-1][:_REJECTED_PREFIX_BYTES], lines[-1].endswith(b"\n")
            if len(lines) > 1:
                yield _parse_lines(lines[:-1], line_index, sum(map(len, lines)), fields)
            yield _reject_oversized_line(lines[-1], line_index + len(lines) - 1, fields)
            while not is_complete and (line_remainder := stream.readline(BLOCK_BYTES)):
                byte_count += len(line_remainder)
                is_complete = line_remainder.endswith(b"\n")
        elif file_range.start == line_index == 0 and (
            records := _unwrap_single_line(lines, stream, fields)
        ):
            yield from _build_unwrapped_blocks(records, byte_count, fields)
        else:
            yield _parse_lines(lines, line_index, byte_count, fields)
        line_index += len(lines)
        total_bytes += byte_count
        if read_error:
            raise read_error


def _iter_json_values(stream: BinaryIO) -> Iterator[tuple[Any, int, int]]:
    """Yield `(value, line_index, size)` for each top-level array item and other top-level value."""
    text_stream = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
    decode = json.JSONDecoder().raw_decode
    text, offset, line_index = "", 0, 0
    state, is_at_eof = "top level", False
    while True:
        start = _WHITESPACE_PATTERN.match(text, offset).end()  # type: ignore[union-attr]
        line_index += text.count("\n", offset, start)
        offset = start
        if next_state := _STATE_TRANSITIONS.get((state, text[offset : offset + 1])):
            state, offset = next_state, offset + 1
            continue
        if offset < len(text) and state == "after item":
            raise InvalidFileError("not valid JSON (expected ',' or ']'). Fix it", line_index)
        try:
            value, end = decode(text, offset)
        except RecursionError:
            raise InvalidFileError(_NESTING_TOO_DEEP_MESSAGE, line_index) from None
        except ValueError as error:
            if is_at_eof and offset == len(text) and state == "top level":
                return
            error_offset = getattr(error, "pos", offset)
            # More input can only resolve an unterminated string or an error near the buffer's end.
            if is_at_eof or (len(text) - error_offset > 64 and "Unterminated" not in str(error)):
                cause = f"not valid JSON ({getattr(error, 'msg', error)}). Fix or complete it"
                error_line_index = line_index + text.count("\n", offset, error_offset)
                raise InvalidFileError(cause, error_line_index) from None
            if len(text) - offset >= MAX_RECORD_BYTES:
                raise InvalidFileError(RECORD_TOO_LARGE_MESSAGE, line_index) from None
            next_text = text_stream.read(max(4 * BLOCK_BYTES, len(text) - offset))
            text, offset, is_at_eof = text[offset:] + next_text, 0, not next_text
            continue
        yield value, line_index, end - offset
        line_index += text.count("\n", offset, end)
        offset = end
        state = "top level" if state == "top level" else "after item"


def build_blocks(
    records: Iterator[tuple[Any, int, int]], fields: tuple[str, ...]
) -> Iterator[Block]:
    """Group `(record, line_index, size)` tuples into blocks of about `BLOCK_BYTES`."""
    while True:
        values, line_indices, byte_count = [], [], 0
        for value, line_index, size in records:
            values.append(value)
            line_indices.append(line_index)
            byte_count += size + 1
            if byte_count >= BLOCK_BYTES:
                break
        if not values:
            return
        columns = [[_get_field_or_error(value, field) for value in values] for field in fields]
        yield Block(columns, line_indices, line_indices[-1] + 1, byte_count, values.__getitem__)


def _read_json_values(stream: BinaryIO, fields: tuple[str, ...]) -> Iterator[Block]:
    is_array = _peek_head(stream).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
    values = _iter_json_values(stream)
    first_values = list(islice(values, 0 if is_array else 2))
    if len(first_values) == 1:
        value, _, byte_count = first_values[0]
        if records := unwrap_records(value, fields):
            return _build_unwrapped_blocks(records, byte_count, fields)
    return build_blocks(chain(first_values, values), fields)


def _peek_head(stream: BinaryIO) -> bytes:
    return stream.peek(4096)[:4096]  # type: ignore[attr-defined]


def _has_one_value_per_line(stream: BinaryIO) -> bool:
    head = _peek_head(stream)
    # Classic Mac OS terminates lines with a carriage return only.
    has_cr_terminators = b"\n" not in head and b"}\r{" in head
    return not _MULTILINE_JSON_PATTERN.match(head) and not has_cr_terminators


def is_splittable(file: InputFile) -> bool:
    """Return whether each byte range of `file` has its part of the records."""
    with open_stream(file) as (stream, _):
        if not _has_one_value_per_line(stream):
            return False
        return stream.readline(_MAX_FIRST_LINE_BYTES).endswith(b"\n") and bool(stream.read(1))


def read_json(
    file_range: FileRange, fields: tuple[str, ...], flat_text: bool = False
) -> Iterator[Block]:
    with open_stream(file_range.file) as (stream, get_stored_offset):
        if _has_one_value_per_line(stream):
            blocks = _read_json_lines(stream, file_range, fields, flat_text)
        elif file_range.start == 0:
            blocks = _read_json_values(stream, fields)
        else:
            return  # the file is not splittable, so its first range reads all of it
        yield from add_read_fractions(blocks, file_range, get_stored_offset)
