"""The `Block` that the reader of every file format yields, and the helpers that readers share."""

import io
import lzma
from collections.abc import Callable, Iterator, Sequence
from compression import zstd
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from isal import isal_zlib

from distpack import storage
from distpack.corpus.decompression import open_decompressed
from distpack.corpus.input_splits import FileRange, InputFile
from distpack.kernels.text_array import TextArray

BLOCK_BYTES = 256 << 10  # a batch and its working arrays fit in the cache of one CPU core
# Flat text needs so little work per byte that the Python calls for each block dominate. The first
# blocks of a file range are still small, for the callers that read only its start.
FLAT_TEXT_BLOCK_FACTOR = 4
MAX_RECORD_BYTES = 256 << 20
RECORD_TOO_LARGE_MESSAGE = (
    f"a record is larger than {MAX_RECORD_BYTES >> 20} MiB. Divide it into smaller records"
)
UTF16_MESSAGE = "the text appears to be UTF-16. Save it as UTF-8"
MISSING_FIELD_REMEDY = "Name one with --text-field"
MISSING = msgspec.UNSET
ALL_FIELDS = "*"  # the value of this field is the whole record, normally a dict
READ_ERRORS: tuple[Any, ...] = (
    EOFError,
    OSError,
    OverflowError,
    UnicodeDecodeError,
    isal_zlib.error,
    lzma.LZMAError,
    pa.ArrowException,
    zstd.ZstdError,
)

_NOT_UTF8_MESSAGE = "the file is UTF-16 or UTF-32. Save it as UTF-8"
_CAUSES_BY_MAGIC_BYTES = {
    b"version https://git-lfs": "the file is a Git LFS pointer, not the data. Run git lfs pull",
    b"\xff\xfe": _NOT_UTF8_MESSAGE,
    b"\xfe\xff": _NOT_UTF8_MESSAGE,
    b"\0\0\xfe\xff": _NOT_UTF8_MESSAGE,
    b"\x1f\x8b": "the file is compressed with gzip. Add .gz to its name",
    b"\x28\xb5\x2f\xfd": "the file is compressed with zstd. Add .zst to its name",
    b"\xfd7zXZ\0": "the file is compressed with xz. Add .xz to its name",
}


class Utf8Text(bytes):
    """A large text that a reader has validated, but not decoded."""

    __slots__ = ()


class InvalidFileError(Exception):
    """The remainder of a file cannot be read. `line_index` counts as in `Block.line_indices`."""

    def __init__(self, cause: str, line_index: int | None = None) -> None:
        self.cause, self.line_index = cause, line_index


class Block(NamedTuple):
    """Consecutive records, as one column for each requested field.

    `line_indices` counts from 0 at the start of the file range; in a table it counts rows. A record
    that could not be parsed has an `InvalidRecordError` in each column. `get_raw_record(i)` returns
    record `i` as it is stored in the file. A reader that is called with `flat_text` may return its
    first column as a `TextArray`, whose records are all valid.
    """

    columns: Sequence[Sequence[Any]]
    line_indices: Sequence[int]
    next_line_index: int
    byte_count: int
    get_raw_record: Callable[[int], Any]
    read_fraction: float = 1.0  # estimated fraction of the file range read, including this block
    position_unit: str | None = None  # what `line_indices` counts, if not lines or rows


def select_records(block: Block, is_selected: np.ndarray) -> Block:
    indices = np.flatnonzero(is_selected).tolist()
    return block._replace(
        columns=[
            column.select_texts(is_selected)
            if isinstance(column, TextArray)
            else [column[index] for index in indices]
            for column in block.columns
        ],
        line_indices=[block.line_indices[index] for index in indices],
        get_raw_record=lambda index: block.get_raw_record(indices[index]),
    )


def _has_member(items: list[Any], key: str) -> bool:
    return any(isinstance(item, dict) and key in item for item in items)


def get_field(record: Any, field: str, maps_lists: bool = True) -> Any:
    """Return the value of `field`: a key of `record`, or else a dotted path of keys and indices.

    With `maps_lists`, a key that is applied to a list of objects gives the list of their values.
    """
    if isinstance(record, dict) and field in record:
        return record[field]
    if field == ALL_FIELDS:
        return record
    for key in field.split("."):
        if isinstance(record, dict):
            record = record.get(key, MISSING)
        elif isinstance(record, list) and key.isdecimal() and int(key) < len(record):
            record = record[int(key)]
        elif isinstance(record, list) and maps_lists and _has_member(record, key):
            record = [item.get(key) if isinstance(item, dict) else None for item in record]
        else:
            return None if record is None else MISSING
    return record


def list_field_names(record: dict[str, Any]) -> list[str]:
    nested_names = [
        f"{key}.{nested_key}"
        for key, value in record.items()
        for item in (value[:1] if isinstance(value, list) else [value])
        if isinstance(item, dict)
        for nested_key in item
    ]
    return [*record, *nested_names]


def format_missing_field_message(
    field: str, available_fields: Sequence[str], remedy: str = MISSING_FIELD_REMEDY
) -> str:
    names = ", ".join(repr(name[:60]) for name in available_fields[:30]) or "none"
    return f"there is no field {field!r}; the fields found are {names}. {remedy}"


def format_invalid_utf8_message(error: UnicodeDecodeError) -> str:
    return f"byte 0x{error.object[error.start]:02x} is not valid UTF-8. Save the file as UTF-8"


def _check_magic_bytes(head: bytes, is_compressed: bool) -> None:
    for magic_bytes, cause in _CAUSES_BY_MAGIC_BYTES.items():
        is_lfs_pointer = magic_bytes.startswith(b"version")
        if head.startswith(magic_bytes) and (is_lfs_pointer or not is_compressed):
            raise InvalidFileError(cause, 0)


@contextmanager
def open_stream(file: InputFile) -> Iterator[tuple[BinaryIO, Callable[[], int]]]:
    """Yield the decompressed stream, and a function that returns the offset in the stored file."""
    with ExitStack() as stack:
        raw_stream = stack.enter_context(storage.open_input(file.location))
        buffer_size = 64 << 10 if storage.is_local(file.location) else 4 << 20
        buffered_stream: Any = io.BufferedReader(raw_stream, buffer_size)

        def get_stored_offset() -> int:
            return file.size if raw_stream.closed else buffered_stream.tell()

        stream = buffered_stream
        if file.compression:
            _check_magic_bytes(stream.peek(32), is_compressed=True)
            stream = stack.enter_context(open_decompressed(stream, file.compression))
        _check_magic_bytes(stream.peek(32), is_compressed=False)
        yield stream, get_stored_offset


def add_read_fractions(
    blocks: Iterator[Block], file_range: FileRange, get_stored_offset: Callable[[], int]
) -> Iterator[Block]:
    range_size = max(file_range.end - file_range.start, 1)
    for block in blocks:
        yield block._replace(read_fraction=(get_stored_offset() - file_range.start) / range_size)
