"""Streams the Parquet table of removed records, with one id range in memory at a time."""

import io
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from distpack.corpus.files import Corpus
from distpack.formats.curation import CAUSES, CONTAMINATED
from distpack.kernels.ragged import Ragged, numpy_to_arrow
from distpack.stages.curation.decisions import select_duplicates
from distpack.stages.curation.record_ids import RecordIds
from distpack.stages.curation.references import References

_ROW_GROUP_SIZE = 1 << 17
_SCHEMA = pa.schema(
    {"source": pa.string(), "file": pa.string(), "record": pa.int64(), "cause": pa.string()}
    | {"kept_source": pa.string(), "kept_file": pa.string(), "kept_record": pa.int64()}
    | {"reference_file": pa.string(), "reference_record": pa.int64()}
)


def _build_strings(texts: Iterable[str]) -> pa.Array:
    data, offsets = Ragged.from_bytes([text.encode(errors="backslashreplace") for text in texts])
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def _build_nullable(values: np.ndarray, is_valid: np.ndarray) -> pa.Array:
    """Return an array that has `values` where `is_valid` is true, and nulls elsewhere."""
    all_values = np.zeros(len(is_valid), np.int64)
    all_values[is_valid] = values
    buffers = [pa.py_buffer(np.packbits(is_valid, bitorder="little")), pa.py_buffer(all_values)]
    return pa.Array.from_buffers(pa.int64(), len(is_valid), buffers)


class _DrainableSink(io.RawIOBase):
    def __init__(self) -> None:
        self.blocks: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self.blocks.append(bytes(data))
        return len(data)

    def drain(self) -> bytes:
        blocks, self.blocks = self.blocks, []
        return b"".join(blocks)


def iter_removed_table_bytes(
    decision_arrays: Iterable[np.ndarray],
    corpus: Corpus,
    record_ids: RecordIds,
    references: References | None,
) -> Iterator[bytes]:
    from pyarrow import parquet

    file_sources = _build_strings(corpus.job.sources[i].name for i in corpus.file_source_indices)
    file_names = _build_strings(file.name for file in corpus.files)
    reference_names = _build_strings(references.file_names if references else [])

    def build_record_columns(ids: np.ndarray, is_valid: np.ndarray) -> list[pa.Array]:
        files, records = (
            _build_nullable(values, is_valid) for values in record_ids.locate_records(ids[is_valid])
        )
        return [file_sources.take(files), file_names.take(files), records]

    def build_batch(ids: np.ndarray, causes: np.ndarray, targets: np.ndarray) -> pa.RecordBatch:
        entries = targets[is_contaminated := causes == CONTAMINATED]
        files, records = (
            _build_nullable(values, is_contaminated)
            for values in (references.locate_entries(entries) if references else (entries, entries))
        )
        columns = build_record_columns(ids, np.ones(len(ids), bool))
        columns.append(_build_strings(CAUSES).take(numpy_to_arrow(causes)))
        columns += build_record_columns(targets, select_duplicates(causes))
        return pa.record_batch([*columns, reference_names.take(files), records], _SCHEMA)

    sink = _DrainableSink()
    with parquet.ParquetWriter(sink, _SCHEMA, compression="zstd") as writer:
        for decisions in decision_arrays:
            for start in range(0, len(decisions), _ROW_GROUP_SIZE):
                writer.write_batch(build_batch(*decisions[start : start + _ROW_GROUP_SIZE].T))
                yield sink.drain()
    yield sink.drain()
