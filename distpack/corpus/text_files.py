"""Reads text files: as one document, or as the documents between delimiters."""

import codecs
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from distpack.corpus.blocks import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    RECORD_TOO_LARGE_MESSAGE,
    UTF16_MESSAGE,
    Block,
    InvalidFileError,
    Utf8Text,
    add_read_fractions,
    format_invalid_utf8_message,
    open_stream,
)
from distpack.corpus.input_splits import FileRange
from distpack.errors import DistpackError, InvalidRecordError

SECTION_BYTES = 1 << 20  # the maximum size of the documents of a file that is too large to be one
_ESCAPE_PATTERN = re.compile(r"\\([nrtf0\\])")
_ESCAPED_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "0": "\0", "\\": "\\"}

# The bytes of a document, or None if it is too large, and the index of its first line.
type _Document = tuple[bytes | None, int]


def parse_delimiter(option_value: str) -> str:
    """Resolve the backslash escapes of `--text-delimiter`. CRLF becomes LF, as in the text."""
    if not option_value:
        raise DistpackError(r"--text-delimiter is empty. Pass a text, such as '\n' for lines.")
    delimiter = _ESCAPE_PATTERN.sub(lambda match: _ESCAPED_CHARACTERS[match[1]], option_value)
    return delimiter.replace("\r\n", "\n")


def _iter_chunks(stream: BinaryIO, has_cr_terminators: bool = False) -> Iterator[bytes]:
    """Yield the stream without its byte order mark, and with CRLF replaced by LF."""
    data = stream.read(BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
    while data:
        if data.endswith(b"\r") and stream.peek(1).startswith(b"\n"):  # type: ignore[attr-defined]
            data = data[:-1]
        data = data.replace(b"\r\n", b"\n")
        yield data.replace(b"\r", b"\n") if has_cr_terminators else data
        data = stream.read(BLOCK_BYTES)


def _find_section_end(buffer: bytearray) -> int:
    """Return the offset of the last paragraph, line, word or character that starts in the limit."""
    for separator, kept_length in ((b"\n\n", 2), (b"\n", 1), (b" ", 0)):
        if (offset := buffer.rfind(separator, SECTION_BYTES // 2, SECTION_BYTES)) > 0:
            return offset + kept_length
    offsets = range(SECTION_BYTES, SECTION_BYTES - 4, -1)
    return next((offset for offset in offsets if buffer[offset] & 0xC0 != 0x80), SECTION_BYTES)


def _iter_sections(chunks: Iterator[bytes], is_too_large: bool) -> Iterator[_Document]:
    """Yield the whole text, or sections of it if it exceeds `MAX_RECORD_BYTES`."""
    buffer, line_index = bytearray(), 0
    for chunk in chunks:
        buffer += chunk
        is_too_large |= len(buffer) > MAX_RECORD_BYTES
        while is_too_large and len(buffer) > SECTION_BYTES:
            section = bytes(buffer[: _find_section_end(buffer)])
            del buffer[: len(section)]
            yield section, line_index
            line_index += section.count(b"\n")
    text = Utf8Text(buffer)
    del buffer
    yield text, line_index


def _iter_delimited_documents(chunks: Iterator[bytes], delimiter: bytes) -> Iterator[_Document]:
    """Yield the non-empty texts between delimiters, without the line breaks around them."""
    buffer, line_index, is_discarding = bytearray(), 0, False
    delimiter_line_count = delimiter.count(b"\n")
    while True:
        chunk = next(chunks, None)
        search_start = max(len(buffer) - len(delimiter) + 1, 0)
        buffer += chunk or b""
        if chunk is None or buffer.find(delimiter, search_start) >= 0:
            texts = bytes(buffer).split(delimiter)
            buffer = bytearray(b"" if chunk is None else texts.pop())
            for text in texts:
                if not is_discarding and (document := text.strip(b"\n")):
                    yield document, line_index + len(text) - len(text.lstrip(b"\n"))
                line_index += text.count(b"\n") + delimiter_line_count
                is_discarding = False
        if chunk is None:
            return
        if len(buffer) > MAX_RECORD_BYTES:
            if not is_discarding:
                yield None, line_index
            discarded_length = len(buffer) - len(delimiter) + 1
            line_index += buffer.count(b"\n", 0, discarded_length)
            buffer, is_discarding = buffer[discarded_length:], True


def _decode_document(data: bytes | None, line_index: int) -> tuple[Any, int]:
    """Return the text or an `InvalidRecordError`, and the index of the line to report."""
    if data is None:
        return InvalidRecordError(RECORD_TOO_LARGE_MESSAGE), line_index
    if b"\0" in data[:2] and b"\0" in data[2:4]:
        return InvalidRecordError(UTF16_MESSAGE), line_index
    offset = 0
    try:
        if len(data) <= BLOCK_BYTES:
            return data.decode(), line_index
        # As a `str`, a large text would need up to four bytes for each character.
        while offset < len(data):
            end = offset + BLOCK_BYTES
            offset += codecs.utf_8_decode(data[offset:end], None, end >= len(data))[1]
    except UnicodeDecodeError as error:
        line_index += data.count(b"\n", 0, offset + error.start)
        return InvalidRecordError(format_invalid_utf8_message(error)), line_index
    return data if isinstance(data, Utf8Text) else Utf8Text(data), line_index


def _iter_blocks(
    documents: Iterator[_Document], field_count: int, omits_whitespace: bool
) -> Iterator[Block]:
    while True:
        raw_records, values, line_indices, byte_count = [], [], [], 0
        for data, first_line_index in documents:
            value, line_index = _decode_document(data, first_line_index)
            raw_records.append(data or b"")
            values.append(None if omits_whitespace and data and data.isspace() else value)
            line_indices.append(line_index)
            byte_count += len(data or b"")
            if byte_count >= BLOCK_BYTES or data is None:
                break
        if not values:
            return
        columns = [values] * field_count
        yield Block(columns, line_indices, line_index + 1, byte_count, raw_records.__getitem__)


def read_text(file_range: FileRange, fields: tuple[str, ...]) -> Iterator[Block]:
    file = file_range.file
    with open_stream(file) as (stream, get_stored_offset):
        if delimiter := file.text_delimiter:
            head = stream.peek(4096)[:4096]  # type: ignore[attr-defined]
            if b"\0" in head[:2] and b"\0" in head[2:4] and "\0" not in delimiter:
                raise InvalidFileError(UTF16_MESSAGE, 0)
            encoded_delimiter = delimiter.encode(errors="surrogateescape")
            # Classic Mac OS terminates lines with a carriage return only.
            has_cr_terminators = "\n" in delimiter and b"\r" in head[:-1] and b"\n" not in head
            chunks = _iter_chunks(stream, has_cr_terminators)
            documents = _iter_delimited_documents(chunks, encoded_delimiter)
        else:
            documents = _iter_sections(_iter_chunks(stream), file.size > MAX_RECORD_BYTES)
        blocks = _iter_blocks(documents, len(fields), omits_whitespace=bool(delimiter))
        yield from add_read_fractions(blocks, file_range, get_stored_offset)
