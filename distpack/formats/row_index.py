"""The row index of an Arrow shard, with which a reader fetches and verifies single rows.

The file has one record for each row, followed by a summary:

- A record is a copy of the row's per-sequence columns, which saves a request for each of them. It
  is a table of `_INTEGER_COLUMNS`, followed by an IPC message with any other columns.
- The summary has the shard's schema and, for each row, its `RowCounts`, its checksum, and the byte
  ranges of its record and of its per-token columns in the shard. Each of these is stored as
  compressed byte planes, which take about ten bytes for each row in total.

The manifest has the checksum of the summary, which in turn has the checksum of each row.
"""

from collections.abc import Iterable
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from distpack import storage
from distpack.formats.manifest import RowIndexInfo, ShardInfo
from distpack.formats.padding_mask import MASK_COLUMN
from distpack.formats.shard_reader import build_corrupt_shard_error
from distpack.kernels.ragged import Ragged, lengths_to_offsets
from distpack.storage.ranges import read_ranges

# A smaller shard needs no index, because reading it whole is as fast as reading one row.
MIN_INDEXED_SHARD_BYTES = 64 << 10

_TOKEN_COLUMNS = ("input_ids", "labels", "branch_ids")
_INTEGER_COLUMNS = tuple(
    f"seq_{name}" for name in ("lengths", "source", "file", "record", "offset", "padding")
)
_CHECKSUM_MASK = 0xFFFFFFFF


class RowCounts(NamedTuple):
    """For each row, its attention cost and what it adds to the denominator of each loss term."""

    attention_costs: np.ndarray
    autoregressive_counts: np.ndarray
    retention_counts: np.ndarray
    branch_counts: np.ndarray


class _Summary(msgspec.Struct):
    schema: bytes
    columns: dict[str, bytes]


class _RowLayout(NamedTuple):
    """Where the columns of a schema are stored."""

    token_dtypes: dict[str, np.dtype]
    sequence_dtype: np.dtype
    other_schema: pa.Schema

    @classmethod
    def from_schema(cls, schema: pa.Schema) -> _RowLayout:
        def get_dtypes(names: Iterable[str]) -> dict[str, np.dtype]:
            fields = (schema.field(name) for name in names if name in schema.names)
            return {field.name: np.dtype(str(field.type.value_type)) for field in fields}

        tokens, integers = get_dtypes(_TOKEN_COLUMNS), get_dtypes(_INTEGER_COLUMNS)
        known_names = {*tokens, *integers, MASK_COLUMN}
        other_fields = [field for field in schema if field.name not in known_names]
        return cls(tokens, np.dtype(list(integers.items())), pa.schema(other_fields))


def _compress_integers(values: np.ndarray) -> bytes:
    return zstd.compress(values.astype("<i8").view(np.uint8).reshape(-1, 8).T.tobytes(), 1)


def _decompress_integers(data: bytes, count: int) -> np.ndarray:
    byte_planes = np.frombuffer(zstd.ZstdDecompressor().decompress(data, 8 * count), np.uint8)
    return np.ascontiguousarray(byte_planes.reshape(8, count).T).view("<i8")[:, 0]


def _hash_lists(lists: Ragged) -> np.ndarray:
    from distpack.kernels.text_array import hash_byte_spans

    byte_offsets = lists.offsets * lists.values.itemsize
    return hash_byte_spans(lists.values, byte_offsets[:-1], byte_offsets[1:])


def _build_records(batch: pa.RecordBatch, layout: _RowLayout) -> Ragged:
    offsets = Ragged.from_arrow(batch["seq_lengths"]).offsets
    table = np.empty(offsets[-1], layout.sequence_dtype)
    for name in table.dtype.names or ():
        table[name] = Ragged.from_arrow(batch[name]).values
    records = Ragged(table.view(np.uint8), offsets * table.itemsize)
    if not layout.other_schema:
        return records
    others = batch.select(layout.other_schema.names)
    return Ragged.from_bytes(
        [record + others.slice(i, 1).serialize() for i, record in enumerate(records.to_bytes())]
    )


class RowIndexWriter:
    """Collects the index of a shard while its record batches are written."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema, self._layout = schema, _RowLayout.from_schema(schema)
        self._records: list[np.ndarray] = []
        self._summaries: list[dict[str, np.ndarray]] = []

    def add_batch(self, batch: pa.RecordBatch, end_offset: int, counts: RowCounts) -> None:
        """Add the rows of `batch`, whose IPC message ends at `end_offset` in the shard."""
        records = _build_records(batch, self._layout)
        checksums, summary = _hash_lists(records), counts._asdict()
        # The buffers of a message that is read back are views, whose addresses give its layout.
        message = batch.serialize()
        stored_batch = pa.ipc.read_record_batch(message, self._schema)
        for name, dtype in self._layout.token_dtypes.items():
            tokens = Ragged.from_arrow(stored_batch[name])
            start = end_offset - message.size + tokens.values.ctypes.data - message.address
            summary[name] = start + tokens.offsets[:-1] * dtype.itemsize
            checksums += _hash_lists(tokens)
        summary["token_counts"], summary["record_sizes"] = tokens.lengths, records.lengths
        summary["sequence_counts"] = Ragged.from_arrow(batch["seq_lengths"]).lengths
        summary["checksums"] = checksums & _CHECKSUM_MASK
        self._records.append(records.flat)
        self._summaries.append(summary)

    def write_index(self, output: storage.OutputStream, path: str) -> RowIndexInfo:
        for records in self._records:
            output.write(records.data)
        columns = {}
        for name in self._summaries[0]:
            values = np.concatenate([summary[name] for summary in self._summaries])
            is_offsets = name in _TOKEN_COLUMNS
            columns[name] = _compress_integers(np.diff(values, prepend=0) if is_offsets else values)
        data = msgspec.msgpack.encode(_Summary(self._schema.serialize().to_pybytes(), columns))
        output.write(data)
        summary_checksum = xxhash.xxh3_128_hexdigest(data)
        return RowIndexInfo(path, output.size, output.checksum, len(data), summary_checksum)


class RowIndex:
    """Reads single rows of a shard. Opening it reads only the summary."""

    def __init__(self, directory: str, shard: ShardInfo) -> None:
        assert shard.row_index
        self._directory, self._shard, self._file = directory, shard, shard.row_index
        summary_range = max(self._file.size - self._file.summary_size, 0), self._file.summary_size
        (data,) = self._read_ranges(self._file.path, [summary_range])
        if xxhash.xxh3_128_hexdigest(data) != self._file.summary_checksum:
            raise build_corrupt_shard_error(directory, self._file, "checksum mismatch")
        try:  # a checksum does not prove that distpack wrote the file
            summary = msgspec.msgpack.decode(data, type=_Summary)
            self._schema = pa.ipc.read_schema(pa.py_buffer(summary.schema))
            self._layout = _RowLayout.from_schema(self._schema)
            self._columns = {
                name: _decompress_integers(column, shard.rows)
                for name, column in summary.columns.items()
            }
            for name in self._layout.token_dtypes:
                self._columns[name] = self._columns[name].cumsum()
            self._record_offsets = lengths_to_offsets(self._columns["record_sizes"])
            self.sequence_counts = self._columns["sequence_counts"]
            self.counts = RowCounts(*(self._columns[name] for name in RowCounts._fields))
        except (pa.ArrowException, OSError, KeyError, ValueError, zstd.ZstdError) as error:
            raise build_corrupt_shard_error(directory, self._file, error) from None

    def _read_ranges(self, path: str, ranges: list[tuple[int, int]]) -> list[bytes]:
        return read_ranges(storage.join_location(self._directory, path), ranges)

    def read_rows(self, indices: np.ndarray) -> pa.RecordBatch:
        """Return the rows at `indices`, which must not be empty, after verifying each."""
        columns = {name: values[indices] for name, values in self._columns.items()}
        record_ranges = zip(self._record_offsets[indices], columns["record_sizes"])
        token_ranges = [
            byte_range
            for name, dtype in self._layout.token_dtypes.items()
            for byte_range in zip(columns[name], columns["token_counts"] * dtype.itemsize)
        ]
        with ThreadPoolExecutor(1) as pool:  # so that the latencies of the two files overlap
            pending_records = pool.submit(self._read_ranges, self._file.path, list(record_ranges))
            token_buffers = self._read_ranges(self._shard.path, token_ranges)
        records = pending_records.result()
        buffers_by_column = batched(token_buffers, len(indices), strict=True)
        buffers_by_name = dict(zip(self._layout.token_dtypes, buffers_by_column))
        for index, expected_checksum, *parts in zip(
            indices, columns["checksums"], records, *buffers_by_name.values()
        ):
            if sum(map(xxhash.xxh3_64_intdigest, parts)) & _CHECKSUM_MASK != expected_checksum:
                cause = f"checksum mismatch in row {index}, as read with {self._file.path}"
                raise build_corrupt_shard_error(self._directory, self._shard, cause)
        try:
            arrays = self._decode_records(records, columns["sequence_counts"])
            token_offsets = lengths_to_offsets(columns["token_counts"])
            for name, dtype in self._layout.token_dtypes.items():
                values = np.frombuffer(b"".join(buffers_by_name[name]), dtype)
                arrays[name] = Ragged(values, token_offsets).to_arrow(large=False)
            names = (name for name in self._schema.names if name != MASK_COLUMN)
            batch = pa.record_batch({name: arrays[name] for name in names})
            batch.validate(full=True)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise build_corrupt_shard_error(self._directory, self._file, error) from None
        return batch

    def _decode_records(
        self, records: list[bytes], sequence_counts: np.ndarray
    ) -> dict[str, pa.Array]:
        _, sequence_dtype, other_schema = self._layout
        sized_records = list(zip(records, sequence_counts * sequence_dtype.itemsize))
        table = np.frombuffer(b"".join(data[:size] for data, size in sized_records), sequence_dtype)
        offsets = lengths_to_offsets(sequence_counts)
        arrays = {
            name: Ragged(table[name], offsets).to_arrow(large=False)
            for name in sequence_dtype.names or ()
        }
        if other_schema:
            messages = (pa.py_buffer(data[size:]) for data, size in sized_records)
            rows = [pa.ipc.read_record_batch(message, other_schema) for message in messages]
            arrays |= zip(other_schema.names, pa.concat_batches(rows).columns)
        return arrays
