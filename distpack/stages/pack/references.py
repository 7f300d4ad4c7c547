"""Lets the shuffle move references to sequences, so that shards are built from the chunks directly.

A reference locates the body of a sequence in a chunk, and has its hash. The shuffle computes the
hashes while it verifies the chunk, so a shard task can verify the few ranges that it reads.
"""

from typing import NamedTuple

import numpy as np

from distpack import storage
from distpack.errors import CorruptFileError
from distpack.formats.chunks import map_columns
from distpack.formats.intermediate_file import open_local_file
from distpack.kernels.file_spans import read_file_spans
from distpack.kernels.ragged import Ragged
from distpack.kernels.text_array import hash_byte_spans
from distpack.packing.segmentation import Sequences, allocate_sequences, locate_bodies
from distpack.runtime.runner import Runner
from distpack.stages.pack.partitions import (
    ChunkRef,
    MeasuredPartitions,
    PackContext,
    PartitionReader,
    derive_labels,
)

# Each sequence costs a system call, which is slower than copying a shorter one twice.
MIN_MEAN_SEQUENCE_TOKENS = 256
_MAX_MEMORY_FRACTION = 0.25

type Fields = dict[str, np.ndarray]


def _list_chunk_refs(partitions: MeasuredPartitions) -> dict[tuple[int, int], ChunkRef]:
    return {
        (partition.group_index, index): ref
        for partition, _ in partitions
        for index, ref in enumerate(partition.chunk_refs)
    }


def _hash_bodies(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    item_size = values.itemsize
    return hash_byte_spans(values, starts * item_size, (starts + lengths) * item_size)


def build_references(reader: PartitionReader, sequences: Sequences) -> Fields:
    """Return the reference of each of `sequences`, as scalar columns."""
    context = reader.context
    chunk_indices, document_starts = reader.locate_documents()
    chunk_indices = chunk_indices[sequences.document_index]
    body_starts = document_starts[sequences.document_index] + sequences.body_start
    references = {
        "group_index": np.full(len(body_starts), reader.partition.group_index, np.int32),
        "chunk_index": chunk_indices.astype(np.int32),
        "body_start": body_starts,
        "body_length": sequences.body_length,
        "start": sequences.start,
        "length": sequences.length,
    }
    starts, _, lengths = locate_bodies(context.policy, sequences._replace(body_start=body_starts))
    hashes = {name: np.empty(len(starts), np.uint64) for name in context.column_names}
    for chunk_index, ref in enumerate(reader.partition.chunk_refs):
        indices = np.flatnonzero(chunk_indices == chunk_index)
        with map_columns(context.chunk_directory, ref.chunk) as columns:
            for name in hashes:
                hashes[name][indices] = _hash_bodies(
                    columns[name], starts[indices], lengths[indices]
                )
    return references | {f"{name}_hash": values for name, values in hashes.items()}


class ReferenceResolver(NamedTuple):
    """Reads the tokens that references locate."""

    context: PackContext
    chunk_refs: dict[tuple[int, int], ChunkRef]  # by group index and index within the group

    def read_tokens(self, fields: Fields) -> dict[str, Ragged]:
        """Remove the references of one chunk group from `fields`, and return their columns."""
        context = self.context.select_source(int(fields["seq_source"][0]))
        group_index = int(fields.pop("group_index")[0])
        chunk_indices = fields.pop("chunk_index")
        sequences = Sequences(chunk_indices, *map(fields.pop, Sequences._fields[1:]))
        starts, destinations, lengths = locate_bodies(context.policy, sequences)
        tokens = {}
        for name in context.column_names:
            dtype = np.dtype(self.chunk_refs[group_index, 0].chunk.columns[name][0])
            tokens[name] = allocate_sequences(context.policy, name, dtype, sequences)
            values, expected_hashes = tokens[name].values, fields.pop(f"{name}_hash")
            for chunk_index in np.unique(chunk_indices).tolist():
                chunk = self.chunk_refs[group_index, chunk_index].chunk
                location = storage.join_location(context.chunk_directory, chunk.name)
                indices = np.flatnonzero(chunk_indices == chunk_index)
                with open_local_file(location) as file:
                    is_complete = read_file_spans(
                        file.fileno(),
                        chunk.columns[name][1] + starts[indices] * dtype.itemsize,
                        lengths[indices] * dtype.itemsize,
                        values,
                        destinations[indices] * dtype.itemsize,
                    )
                hashes = _hash_bodies(values, destinations[indices], lengths[indices])
                if not is_complete or not np.array_equal(hashes, expected_hashes[indices]):
                    raise CorruptFileError(location, "checksum mismatch")
        if context.column_names != self.context.column_names:
            tokens["labels"] = derive_labels(context.policy, tokens["input_ids"], sequences)
        return tokens


def choose_resolver(
    context: PackContext, partitions: MeasuredPartitions, runner: Runner
) -> ReferenceResolver | None:
    """Return a resolver if reading at random is fast: the chunks fit in this node's page cache."""
    if not storage.is_local(context.chunk_directory) or runner.has_other_nodes():
        return None
    chunk_refs = _list_chunk_refs(partitions)
    chunks = [ref.chunk for ref in chunk_refs.values()]
    token_count = sum(chunk.token_count for chunk in chunks)
    mean_length = token_count / sum(chunk.document_count for chunk in chunks)
    if min(mean_length, context.policy.seq_len) < MIN_MEAN_SEQUENCE_TOKENS:
        return None
    if sum(chunk.size for chunk in chunks) > _MAX_MEMORY_FRACTION * runner.get_memory_bytes():
        return None
    return ReferenceResolver(context, chunk_refs)
