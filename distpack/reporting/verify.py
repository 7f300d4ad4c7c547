"""`distpack verify`: checks every file against the manifest, and the manifest against the rows."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import msgspec
import pyarrow as pa

from distpack import storage
from distpack.errors import DistpackError
from distpack.formats.chunks import IGNORE_INDEX
from distpack.formats.manifest import FileInfo, ShardInfo, compute_manifest_checksum, read_manifest
from distpack.formats.padding_mask import MASK_COLUMN, build_mask_column, find_padding_indices
from distpack.formats.shard_reader import iter_shard_batches
from distpack.kernels.ragged import Ragged, lengths_to_offsets
from distpack.runtime.progress import format_count


class _ShardCounts(NamedTuple):
    row_count: int
    sequence_count: int
    token_count: int  # excluding padding
    padding_count: int
    document_count: int  # 0 in a `.bin` shard, which does not store where a sequence is from
    has_valid_lengths: bool  # `seq_lengths` sums to each row's length, and any padding is valid


def _find_file_problem(output_directory: str, file: FileInfo) -> str | None:
    location = storage.join_location(output_directory, file.path)
    if storage.get_file_type(location) != "file":
        return f"{file.path} is missing"
    if file.path == "README.md":  # the dataset card is meant to be edited
        return None
    actual_size = storage.list_files(location)[0].size
    if actual_size != file.size:
        return f"{file.path} has {format_count(actual_size, 'byte')} instead of {file.size:,}"
    if storage.compute_checksum(location) != file.checksum:
        return f"{file.path} does not match its checksum"
    return None


def _is_padding_valid(batch: pa.RecordBatch, multiple: int) -> bool:
    """Return whether each sequence is padded to the next multiple with untrained tokens."""
    lengths, padding = (
        Ragged.from_arrow(batch[name]).values for name in ("seq_lengths", "seq_padding")
    )
    if (lengths % multiple).any() or not ((padding >= 0) & (padding < multiple)).all():
        return False
    if "labels" not in batch.schema.names:
        return batch[MASK_COLUMN].equals(build_mask_column(batch))
    labels = Ragged.from_arrow(batch["labels"]).values
    return bool((labels[find_padding_indices(lengths, padding)] == IGNORE_INDEX).all())


def _count_shard_contents(output_directory: str, multiple: int, shard: ShardInfo) -> _ShardCounts:
    row_count = sequence_count = token_count = padding_count = document_count = 0
    has_valid_lengths = True
    for batch in iter_shard_batches(output_directory, shard):
        ids = Ragged.from_arrow(batch["input_ids"])
        lengths = Ragged.from_arrow(batch["seq_lengths"])
        row_count += len(batch)
        sequence_count += len(lengths.values)
        token_count += len(ids.values)
        if "seq_offset" in batch.schema.names:
            document_count += int((Ragged.from_arrow(batch["seq_offset"]).values == 0).sum())
        if (lengths_to_offsets(lengths.values)[lengths.offsets] != ids.offsets).any():
            has_valid_lengths = False
        elif "seq_padding" in batch.schema.names:
            padding_count += int(Ragged.from_arrow(batch["seq_padding"]).values.sum())
            has_valid_lengths &= _is_padding_valid(batch, multiple)
    token_count -= padding_count
    return _ShardCounts(
        row_count, sequence_count, token_count, padding_count, document_count, has_valid_lengths
    )


def verify(output: str | os.PathLike[str]) -> list[str]:
    """Check a finished output for missing, modified and unlisted files, and inconsistent counts.

    Args:
        output: The output directory of a job, as a path or a URI.

    Returns:
        One message for each problem, so an empty list for a valid output. The rows are checked
        only if the manifest and the files have no problem.

    Raises:
        DistpackError: If `output` has no `manifest.json`, the manifest is corrupt or has a newer
            format version, or the storage cannot be read.
    """
    output_directory = storage.normalize_location(output)
    manifest = read_manifest(output_directory)
    manifest_json = storage.read_bytes(storage.join_location(output_directory, "manifest.json"))
    problems = []
    if compute_manifest_checksum(msgspec.json.decode(manifest_json)) != manifest.checksum:
        problems.append("manifest.json has been changed")
    for mismatch in manifest.ledger.find_count_mismatches():
        problems.append(f"the ledger does not balance: {mismatch}")
    files = manifest.list_files()
    listed_paths = {file.path for file in files}
    for name in storage.list_file_sizes(storage.join_location(output_directory, "data")):
        if f"data/{name}" not in listed_paths and name.startswith(("train-", "validation-")):
            problems.append(f"data/{name} is not in the manifest, but would be loaded as a shard")
    with ThreadPoolExecutor(4) as pool:
        problems += filter(None, pool.map(partial(_find_file_problem, output_directory), files))
        if problems or not manifest.shards:
            return problems
        multiple = manifest.settings.get("sequence_multiple", 1)
        count_contents = partial(_count_shard_contents, output_directory, multiple)
        try:
            shard_counts = list(pool.map(count_contents, manifest.shards))
        except DistpackError as error:
            return [str(error)]
    for shard, counts in zip(manifest.shards, shard_counts):
        actual = counts.row_count, counts.sequence_count, counts.token_count
        if actual != (shard.rows, shard.sequences, shard.tokens) or not counts.has_valid_lengths:
            problems.append(f"{shard.path} does not contain the rows that the manifest lists")
    stats, ledger = manifest.packing_stats, manifest.ledger
    expected_totals = [
        stats.num_packed_sequences,
        stats.packed_sequences,
        ledger.packed_tokens,
        ledger.padding_tokens or 0,
        ledger.packed_documents if manifest.splits else 0,
    ]
    *actual_totals, _ = map(sum, zip(*shard_counts))
    if actual_totals != expected_totals:
        problems.append("the totals of the shards do not match the stats and the ledger")
    return problems
