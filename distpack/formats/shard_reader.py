"""Reads the rows of Arrow, Parquet, Megatron and flat shards."""

import struct
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from distpack import storage
from distpack.errors import DistpackError
from distpack.formats.flat_tokens import parse_flat_tokens
from distpack.formats.manifest import (
    FileInfo,
    Manifest,
    ShardInfo,
    compute_manifest_checksum,
    read_manifest,
)
from distpack.formats.megatron_index import parse_megatron_index
from distpack.kernels.ragged import Ragged, lengths_to_offsets


def _build_corrupt_file_error(location: str, cause: object) -> DistpackError:
    return DistpackError(
        f"{storage.redact_uri(location)} is corrupt ({cause}). Copy it again, or run the job with "
        "--overwrite."
    )


def build_corrupt_shard_error(directory: str, shard: FileInfo, cause: object) -> DistpackError:
    return _build_corrupt_file_error(storage.join_location(directory, shard.path), cause)


def read_verified_manifest(directory: str) -> Manifest:
    """Like `read_manifest`, but raise if the manifest does not match its own checksum."""
    manifest, location = read_manifest(directory), storage.join_location(directory, "manifest.json")
    manifest_fields = msgspec.json.decode(storage.read_bytes(location))
    if compute_manifest_checksum(manifest_fields) != manifest.checksum:
        raise _build_corrupt_file_error(location, "checksum mismatch")
    return manifest


def read_verified_file(directory: str, file: FileInfo) -> pa.Buffer:
    location = storage.join_location(directory, file.path)
    data = storage.read_buffer(location)
    if data.size != file.size:
        cause = f"its size in bytes is {data.size:,}, expected {file.size:,}"
        raise _build_corrupt_file_error(location, cause)
    if xxhash.xxh3_128_hexdigest(data) != file.checksum:
        raise _build_corrupt_file_error(location, "checksum mismatch")
    return data


def _decode_documents(data: pa.Buffer, index: pa.Buffer, has_header: bool) -> pa.RecordBatch:
    lengths, token_dtype = parse_megatron_index(index)
    token_ids = (parse_flat_tokens if has_header else np.frombuffer)(data, token_dtype)
    input_ids = Ragged(token_ids, lengths_to_offsets(lengths))
    seq_lengths = Ragged(lengths, np.arange(len(lengths) + 1))
    return pa.record_batch(
        [input_ids.to_arrow(), seq_lengths.to_arrow()], ["input_ids", "seq_lengths"]
    )


def iter_shard_batches(directory: str, shard: ShardInfo) -> Iterator[pa.RecordBatch]:
    """Verify the checksum of a shard, then yield its record batches.

    A local Arrow shard is memory-mapped, not copied. In a `.bin` shard, each document is a row.
    """
    data = read_verified_file(directory, shard)
    batches: Iterable[pa.RecordBatch]
    try:
        if shard.index:
            index = read_verified_file(directory, shard.index)
            batches = [_decode_documents(data, index, has_header=shard.source is None)]
        elif shard.path.endswith(".parquet"):
            from pyarrow import parquet

            reader = parquet.ParquetFile(pa.BufferReader(data))
            row_groups = map(reader.read_row_group, range(reader.num_row_groups))
            batches = (batch for row_group in row_groups for batch in row_group.to_batches())
        else:
            batches = pa.ipc.open_stream(data)
        for batch in batches:
            batch.validate(full=True)  # a checksum does not prove that distpack wrote the file
            yield batch
    except (pa.ArrowException, OSError, ValueError, struct.error) as error:
        raise build_corrupt_shard_error(directory, shard, error) from None
