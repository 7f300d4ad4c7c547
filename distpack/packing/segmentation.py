"""Converts document lengths to sequences: filtering, boundary tokens and segmentation."""

from typing import NamedTuple

import numpy as np
from msgspec import UNSET, Struct

from distpack.config import PackingConfig
from distpack.errors import DistpackError
from distpack.formats.boundary_tokens import BoundaryTokens
from distpack.formats.chunks import IGNORE_INDEX, NO_TARGET
from distpack.formats.stats import Ledger
from distpack.kernels.ragged import Ragged, get_indices_within_lists, lengths_to_offsets
from distpack.kernels.spans import copy_spans
from distpack.packing.examples import list_examples
from distpack.runtime.progress import format_count

UNBOUNDED_SEQ_LEN = 1 << 40  # a `seq_len` at which no document is segmented


def round_up(lengths: np.ndarray, multiple: int) -> np.ndarray:
    return lengths if multiple == 1 else lengths + -lengths % multiple


class PackingPolicy(Struct, frozen=True):
    """The packing settings, with defaults applied and tokens resolved to ids."""

    seq_len: int
    strategy: str
    overflow: str
    max_sequences: int | None
    min_length: int
    boundary_tokens: BoundaryTokens
    separator_id: int | None
    seed: int
    stop_token_ids: tuple[int, ...] | None = None  # set for chats, which are cut at a turn's end
    sequence_multiple: int = 1

    def __post_init__(self) -> None:
        if self.boundary_tokens.wraps_each_sequence and self.seq_len <= self.boundary_token_count:
            raise DistpackError(
                f"--seq-len {self.seq_len} leaves no space for text, because each sequence has "
                f"{format_count(self.boundary_token_count, 'boundary token')}. Increase --seq-len."
            )

    @classmethod
    def from_config(
        cls,
        packing: PackingConfig,
        boundary_tokens: BoundaryTokens,
        separator_id: int | None,
        seed: int,
    ) -> PackingPolicy:
        seq_len = packing.seq_len if packing.has_rows else None
        flat_strategy = "shuffled documents" if packing.shuffle else "ordered documents"
        return cls(
            seq_len=seq_len or UNBOUNDED_SEQ_LEN,
            strategy=flat_strategy if packing.format == "bin" else packing.strategy,
            overflow=packing.overflow or ("error" if packing.uses_chat_template else "split"),
            max_sequences=packing.max_sequences,
            min_length=packing.min_length,
            boundary_tokens=boundary_tokens,
            separator_id=separator_id,
            seed=seed,
            sequence_multiple=packing.sequence_multiple,
        )

    def pad_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """Return the space that sequences of `lengths` take in their rows."""
        return round_up(lengths, self.sequence_multiple)

    def get_boundary_ids(self, column_name: str) -> tuple[list[int], list[int]]:
        """Return the values that precede and follow each document in a per-token column."""
        suffix_ids = list(self.boundary_tokens.suffix_ids)
        if self.separator_id is not None:
            suffix_ids.append(IGNORE_INDEX if column_name == "labels" else self.separator_id)
        return list(self.boundary_tokens.prefix_ids), suffix_ids

    @property
    def boundary_token_count(self) -> int:
        return sum(map(len, self.get_boundary_ids("input_ids")))


class Sequences(NamedTuple):
    """Parallel arrays with one element for each sequence.

    The body is the range `body_start : body_start + body_length` of a document. The sequence is
    the range `start : start + length` of the wrapped body: prefix ids, body, suffix ids.
    """

    document_index: np.ndarray
    body_start: np.ndarray
    body_length: np.ndarray
    start: np.ndarray
    length: np.ndarray

    def take(self, indices: np.ndarray) -> Sequences:
        return Sequences(*(field[indices] for field in self))

    @property
    def offset(self) -> np.ndarray:
        """The start of each sequence in its document, including boundary tokens."""
        return self.body_start + self.start

    def intersect_range(
        self, range_start: np.ndarray | int, range_length: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Intersect each sequence with a range of its wrapped body.

        Return the intersection's offset in the range, its offset in the sequence, and its length.
        """
        start = np.maximum(self.start, range_start)
        end = np.minimum(self.start + self.length, range_start + range_length)
        return start - range_start, start - self.start, np.maximum(end - start, 0)


def _filter_documents(
    lengths: np.ndarray, first_targets: np.ndarray, policy: PackingPolicy
) -> tuple[np.ndarray, Ledger]:
    """Return the mask of retained documents. With overflow `error`, long ones count as dropped."""
    target_limit = NO_TARGET
    if policy.overflow == "truncate":
        target_limit = max(policy.seq_len - len(policy.boundary_tokens.prefix_ids), 1)
    has_no_target = first_targets >= target_limit
    is_short = ~has_no_target & (lengths < policy.min_length)
    is_long = ~has_no_target & ~is_short & (lengths + policy.boundary_token_count > policy.seq_len)
    is_long &= policy.overflow in ("drop", "error")
    is_dropped = has_no_target | is_short | is_long
    return ~is_dropped, Ledger(
        no_target_documents=int(has_no_target.sum()),
        short_documents=int(is_short.sum()),
        long_documents=int(is_long.sum()),
        dropped_tokens=int(lengths[is_dropped].sum()),
    )


def _segment_at_row_boundaries(
    sequences: Sequences, row_offsets: np.ndarray | int, row_length: int
) -> Sequences:
    """Segment sequences that start at `row_offsets` within their first rows."""
    segment_counts = (row_offsets + sequences.length - 1) // row_length + 1
    if (segment_counts == 1).all():
        return sequences
    parents = sequences.take(np.repeat(np.arange(len(segment_counts)), segment_counts))
    parent_offsets = np.repeat(np.broadcast_to(row_offsets, len(segment_counts)), segment_counts)
    starts = get_indices_within_lists(segment_counts) * row_length - parent_offsets
    ends = np.minimum(starts + row_length, parents.length)
    starts = np.maximum(starts, 0)
    return parents._replace(start=parents.start + starts, length=ends - starts)


def segment_documents(
    document_indices: np.ndarray,
    full_lengths: np.ndarray,
    policy: PackingPolicy,
    cut_lengths: np.ndarray | None = None,
    examples: Ragged | None = None,
) -> tuple[Sequences, Ledger]:
    """Return the documents' sequences in order, and the truncation and boundary token counts.

    `cut_lengths`, indexed by document index, shortens documents that are to be truncated.
    `examples`, indexed likewise, divides them into bodies that each get the boundary tokens.
    """
    lengths = full_lengths if cut_lengths is None else cut_lengths[document_indices]
    boundary_count = policy.boundary_token_count
    starts = np.zeros(len(document_indices), np.int64)
    if examples:
        document_indices, starts, lengths = list_examples(examples, document_indices)
    zeros = np.zeros_like(starts)
    sequences = Sequences(document_indices, starts, lengths, zeros, lengths + boundary_count)
    if policy.strategy != "concat" or policy.overflow == "truncate":
        if policy.boundary_tokens.wraps_each_sequence:
            bodies = _segment_at_row_boundaries(
                sequences._replace(length=lengths), 0, policy.seq_len - boundary_count
            )
            sequences = Sequences(
                document_index=bodies.document_index,
                body_start=bodies.offset,
                body_length=bodies.length,
                start=np.zeros_like(bodies.length),
                length=bodies.length + boundary_count,
            )
        else:
            sequences = _segment_at_row_boundaries(sequences, 0, policy.seq_len)
    truncated_count = 0
    if policy.overflow == "truncate":
        sequences = sequences.take(
            np.flatnonzero(sequences.offset + sequences.length <= policy.seq_len)
        )
        truncated_count = int((full_lengths + boundary_count > policy.seq_len).sum())
    return sequences, count_segmented_tokens(sequences, full_lengths, truncated_count, policy)


def count_segmented_tokens(
    sequences: Sequences, lengths: np.ndarray, truncated_count: int, policy: PackingPolicy
) -> Ledger:
    """Return the tokens that `sequences` omit from documents of `lengths`, and those they add."""
    prefix_length = len(policy.boundary_tokens.prefix_ids)
    _, _, body_token_counts = sequences.intersect_range(prefix_length, sequences.body_length)
    body_token_count, token_count = int(body_token_counts.sum()), int(sequences.length.sum())
    return Ledger(
        truncated_documents=truncated_count,
        truncated_tokens=int(lengths.sum()) - body_token_count,
        framing_tokens=token_count - body_token_count,
        padding_tokens=int(policy.pad_lengths(sequences.length).sum()) - token_count or UNSET,
    )


class SegmentedDocuments(NamedTuple):
    document_indices: np.ndarray  # of the documents that passed the filter
    sequences: Sequences
    filter_ledger: Ledger
    segmentation_ledger: Ledger


def filter_and_segment_documents(
    document_indices: np.ndarray,
    lengths: np.ndarray,
    first_targets: np.ndarray,
    policy: PackingPolicy,
    cut_lengths: np.ndarray | None = None,
    examples: Ragged | None = None,
) -> SegmentedDocuments:
    """Drop the documents that `policy` excludes, and segment the others. Arrays are parallel."""
    is_retained, filter_ledger = _filter_documents(lengths, first_targets, policy)
    document_indices, lengths = document_indices[is_retained], lengths[is_retained]
    sequences, segmentation_ledger = segment_documents(
        document_indices, lengths, policy, cut_lengths, examples
    )
    return SegmentedDocuments(document_indices, sequences, filter_ledger, segmentation_ledger)


def concatenate_sequences(
    sequences: Sequences, token_offset: int, seq_len: int
) -> tuple[Sequences, np.ndarray]:
    """Concatenate the sequences from `token_offset` on, and segment them at row boundaries.

    Return the segments and their row indices.
    """
    row_offsets = (token_offset + lengths_to_offsets(sequences.length)[:-1]) % seq_len
    segments = _segment_at_row_boundaries(sequences, row_offsets, seq_len)
    return segments, (token_offset + lengths_to_offsets(segments.length)[:-1]) // seq_len


class TokenColumn(NamedTuple):
    """One per-token column of consecutive documents, stored in several arrays."""

    arrays: list[np.ndarray]
    array_indices: np.ndarray  # per document
    starts: np.ndarray  # per document, within its array


def allocate_sequences(
    policy: PackingPolicy, column_name: str, dtype: np.dtype, sequences: Sequences
) -> Ragged:
    """Return a column of `sequences` in which only the boundary tokens are filled in."""
    offsets = lengths_to_offsets(sequences.length)
    values = np.empty(offsets[-1], dtype)
    prefix_ids, suffix_ids = (np.array(ids, dtype) for ids in policy.get_boundary_ids(column_name))
    suffix_starts = len(prefix_ids) + sequences.body_length
    for ids, range_start in ((prefix_ids, 0), (suffix_ids, suffix_starts)):
        if len(ids):
            starts, destinations, lengths = sequences.intersect_range(range_start, len(ids))
            copy_spans(ids, starts, lengths, values, offsets[:-1] + destinations)
    return Ragged(values, offsets)


def locate_bodies(
    policy: PackingPolicy, sequences: Sequences
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Locate the tokens of each sequence that are not boundary tokens.

    Return their start in the document, their start in `allocate_sequences`, and their count.
    """
    prefix_length = len(policy.boundary_tokens.prefix_ids)
    starts, destinations, lengths = sequences.intersect_range(prefix_length, sequences.body_length)
    destinations += lengths_to_offsets(sequences.length)[:-1]
    return starts + sequences.body_start, destinations, lengths


def gather_tokens(
    policy: PackingPolicy, column_name: str, column: TokenColumn, sequences: Sequences
) -> Ragged:
    """Return the tokens of each sequence, including boundary tokens."""
    tokens = allocate_sequences(policy, column_name, column.arrays[0].dtype, sequences)
    starts, destinations, lengths = locate_bodies(policy, sequences)
    starts += column.starts[sequences.document_index]
    array_indices = column.array_indices[sequences.document_index]
    for array_index, array in enumerate(column.arrays):
        indices = np.flatnonzero(array_indices == array_index)
        copy_spans(array, starts[indices], lengths[indices], tokens.values, destinations[indices])
    return tokens
