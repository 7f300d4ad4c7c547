"""The storage format of encoded documents. An input split becomes chunks of bounded size.

A chunk is a flat file of little-endian arrays, each aligned to 64 bytes: the token ids, any other
per-token columns, then the document table, with one `DOCUMENT_DTYPE` element for each document.
The token ids do not include boundary tokens. With `keep_fields`, an Arrow IPC stream with one row
for each document precedes the document table.
"""

from collections.abc import Buffer, Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from msgspec import Struct, field
from numpy.typing import ArrayLike

from distpack import storage
from distpack.formats.field_arrays import FieldTable
from distpack.formats.field_types import FieldType
from distpack.formats.intermediate_file import read_range, verify_checksum
from distpack.kernels.ragged import Ragged

CHUNK_TOKENS = 24 << 20
CHUNK_DOCUMENTS = 1 << 20
IGNORE_INDEX = -100  # the label of a token that is excluded from the loss
NO_TARGET = np.iinfo(np.int32).max
_ALIGNMENT_BYTES = 64

# Not a per-token column: it divides the ids into fill-in-the-middle examples and whole documents.
EXAMPLE_LENGTHS = "example_lengths"
COLUMN_DTYPES: dict[str, np.dtype] = {"labels": np.dtype("<i4"), "branch_ids": np.dtype("<i2")}
COLUMN_DTYPES[EXAMPLE_LENGTHS] = np.dtype("<i4")
DOCUMENT_DTYPE = np.dtype(
    [
        ("hash", "<u8"),  # of its text
        ("record_index", "<i8"),  # within its file range
        ("file_range_index", "<i4"),  # within its input split
        ("length", "<i4"),
        ("first_target", "<i4"),  # the position of its first target token, or NO_TARGET
    ]
)


class DocumentBatch(NamedTuple):
    """A document table and its flat per-token columns, of which `input_ids` is the first."""

    table: np.ndarray
    columns: dict[str, np.ndarray]


def build_document_batch(
    token_ids: Ragged,
    hashes: ArrayLike,
    file_range_indices: ArrayLike,
    record_indices: ArrayLike,
    **columns: np.ndarray,
) -> DocumentBatch:
    table = np.zeros(token_ids.size, DOCUMENT_DTYPE)
    table["hash"] = hashes
    table["file_range_index"] = file_range_indices
    table["record_index"] = record_indices
    table["length"] = token_ids.lengths
    if "labels" in columns:
        starts, ends = token_ids.offsets[:-1], token_ids.offsets[1:]
        target_positions = np.append(np.flatnonzero(columns["labels"] != IGNORE_INDEX), 1 << 62)
        # The first token of a document is never a target, because no token precedes it.
        first_targets = target_positions[np.searchsorted(target_positions, starts + 1)]
        table["first_target"] = np.where(first_targets < ends, first_targets - starts, NO_TARGET)
    return DocumentBatch(table, {"input_ids": token_ids.flat, **columns})


class ChunkFields(Struct, frozen=True):
    """Locates the kept fields of a chunk."""

    start: int
    size: int
    checksum: str
    types: dict[str, FieldType]


# Returns the kept fields of the documents in a document table.
type FieldGetter = Callable[[np.ndarray], FieldTable]


class Chunk(Struct, frozen=True, omit_defaults=True):
    name: str
    checksum: str
    document_count: int = field(name="documents")
    token_count: int = field(name="tokens")
    columns: dict[str, tuple[str, int]]  # name: (dtype, byte offset)
    table_start: int
    table_checksum: str = ""  # release 0.1.0 wrote none
    examples: tuple[int, int, str] | None = None  # EXAMPLE_LENGTHS: byte offset, size, checksum
    fields: ChunkFields | None = None

    @property
    def size(self) -> int:
        return self.table_start + self.document_count * DOCUMENT_DTYPE.itemsize


def _write_aligned_arrays(output: storage.OutputStream, arrays: list[np.ndarray]) -> int:
    """Write `arrays` contiguously at the next aligned byte offset, and return that offset."""
    output.write(bytes(-output.size % _ALIGNMENT_BYTES))
    offset = output.size
    for array in arrays:
        output.write(array.view(np.uint8).data)
    return offset


def _write_fields(output: storage.OutputStream, table: FieldTable) -> ChunkFields:
    start = _write_aligned_arrays(output, [])
    stream = storage.OutputStream(output, checksummed=True)
    batch = pa.RecordBatch.from_struct_array(table.values)
    with pa.ipc.new_stream(stream, batch.schema) as writer:
        writer.write_batch(batch)
    return ChunkFields(start, stream.size, stream.checksum, table.types)


def _write_chunk(
    directory: str,
    first_batch: DocumentBatch,
    remaining_batches: Iterator[DocumentBatch],
    get_fields: FieldGetter | None,
) -> Chunk:
    """Write batches until the chunk is full or `remaining_batches` is exhausted."""
    file_name = f"{storage.generate_unique_name()}.tokens"
    location = storage.join_location(directory, file_name)
    token_count = document_count = 0
    tables: list[np.ndarray] = []
    buffered_columns: dict[str, list[np.ndarray]] = {
        name: [] for name in first_batch.columns if name != "input_ids"
    }
    with storage.open_output(location, checksummed=True) as output:
        for table, columns in chain([first_batch], remaining_batches):
            output.write(columns["input_ids"].view(np.uint8).data)
            for name, arrays in buffered_columns.items():
                arrays.append(columns[name].astype(COLUMN_DTYPES[name], copy=False))
            tables.append(table)
            token_count += len(columns["input_ids"])
            document_count += len(table)
            if token_count >= CHUNK_TOKENS or document_count >= CHUNK_DOCUMENTS:
                break
        column_layouts = {"input_ids": (first_batch.columns["input_ids"].dtype.str, 0)}
        for name, arrays in buffered_columns.items():
            column_layouts[name] = COLUMN_DTYPES[name].str, _write_aligned_arrays(output, arrays)
        fields = _write_fields(output, get_fields(np.concatenate(tables))) if get_fields else None
        table_start = _write_aligned_arrays(output, tables)
    layout = document_count, token_count, column_layouts, table_start
    table_checksum = xxhash.xxh3_128_hexdigest(np.concatenate(tables).view(np.uint8))
    examples = None
    if EXAMPLE_LENGTHS in column_layouts:
        data = np.concatenate(buffered_columns[EXAMPLE_LENGTHS]).view(np.uint8)
        examples = (
            column_layouts.pop(EXAMPLE_LENGTHS)[1],
            len(data),
            xxhash.xxh3_128_hexdigest(data),
        )
    return Chunk(file_name, output.checksum, *layout, table_checksum, examples, fields)


def write_chunks(
    directory: str, batches: Iterator[DocumentBatch], get_fields: FieldGetter | None = None
) -> list[Chunk]:
    return [_write_chunk(directory, first_batch, batches, get_fields) for first_batch in batches]


def _read_verified_chunk(location: str, chunk: Chunk) -> Buffer:
    data = read_range(location)
    verify_checksum(location, data, chunk.checksum)
    return data


def read_document_table(directory: str, chunk: Chunk) -> np.ndarray:
    location = storage.join_location(directory, chunk.name)
    if not chunk.table_checksum:
        data = _read_verified_chunk(location, chunk)
        return np.frombuffer(data, DOCUMENT_DTYPE, offset=chunk.table_start).copy()
    data = read_range(location, chunk.table_start)
    verify_checksum(location, data, chunk.table_checksum)
    return np.frombuffer(data, DOCUMENT_DTYPE)


def _read_section(directory: str, chunk: Chunk, start: int, size: int, checksum: str) -> pa.Buffer:
    location = storage.join_location(directory, chunk.name)
    data = read_range(location, start, size)
    verify_checksum(location, data, checksum)
    return data


def read_example_lengths(directory: str, chunk: Chunk) -> np.ndarray:
    assert chunk.examples
    data = _read_section(directory, chunk, *chunk.examples)
    return np.frombuffer(data, COLUMN_DTYPES[EXAMPLE_LENGTHS])


def read_fields(directory: str, chunk: Chunk) -> pa.StructArray:
    fields = chunk.fields
    assert fields
    data = _read_section(directory, chunk, fields.start, fields.size, fields.checksum)
    return pa.ipc.open_stream(data).read_next_batch().to_struct_array()


def _view_columns(data: Buffer, chunk: Chunk) -> dict[str, np.ndarray]:
    return {
        name: np.frombuffer(data, dtype, chunk.token_count, start)
        for name, (dtype, start) in chunk.columns.items()
    }


def read_columns(directory: str, chunk: Chunk) -> dict[str, np.ndarray]:
    location = storage.join_location(directory, chunk.name)
    return _view_columns(_read_verified_chunk(location, chunk), chunk)


@contextmanager
def map_columns(directory: str, chunk: Chunk) -> Iterator[dict[str, np.ndarray]]:
    """Yield the memory-mapped columns of a local chunk, and verify them after their use."""
    location = storage.join_location(directory, chunk.name)
    data = read_range(location, 0, chunk.size, mapped=True)
    yield _view_columns(data, chunk)
    verify_checksum(location, data, chunk.checksum)
