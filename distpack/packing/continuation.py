"""Orders the documents of a source by how much of each the earlier phases have used.

A document's level is twice its number of copies, minus one if a token budget cut its last copy.
A source is read in passes of increasing level. A pass of an even level has every document at or
below that level. A pass of an odd level has the rest, or tail, of each cut document at that level.
Without earlier phases every level is 0, so each pass is one epoch.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import UNSET

from distpack.formats.boundary_tokens import BoundaryTokens
from distpack.formats.phases import RecordUsage
from distpack.formats.stats import Ledger
from distpack.kernels.ragged import Ragged, lengths_to_offsets
from distpack.packing.examples import list_examples
from distpack.packing.mixing import SourceSize
from distpack.packing.segmentation import (
    PackingPolicy,
    Sequences,
    count_segmented_tokens,
    segment_documents,
)


class GroupUsage(NamedTuple):
    """What the earlier phases used of a range of consecutive records."""

    file_offsets: np.ndarray  # of the first record of each file, relative to the range
    phases: list[tuple[bytes, bool]]  # a `RecordUsage`, and whether its token offsets still apply

    def compute_levels(
        self,
        file_indices: np.ndarray,
        record_indices: np.ndarray,
        lengths: np.ndarray,
        examples: Ragged | None,
        policy: PackingPolicy,
        may_cut: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the level and the tail length of each document. Arrays are in input order.

        A tail length includes the boundary tokens that the tail's sequences have under `policy`.
        """
        boundary_count = policy.boundary_token_count
        body_counts = examples.lengths if examples else np.ones_like(lengths)
        wrapped_lengths = (lengths + body_counts * boundary_count) * may_cut
        wraps = policy.boundary_tokens.wraps_each_sequence
        # The boundary tokens that each sequence after a document's first adds to `wrapped_lengths`.
        repeated_counts = (body_counts == 1) * boundary_count * wraps
        positions = self.file_offsets[file_indices - file_indices[0]] + record_indices
        # A chat record can have several documents. It counts as used if any of them was.
        sample_counts = np.bincount(positions)[positions]
        copy_counts, missing_counts = np.zeros((2, len(positions)), np.int64)
        for data, is_resumable in self.phases:
            usage = RecordUsage.from_bytes(data)
            copy_counts += usage.copy_counts[positions]
            if is_resumable:
                missing_counts += usage.copy_counts[positions] * wrapped_lengths
                missing_counts -= usage.token_counts[positions]
                later_counts = usage.sequence_counts[positions] - usage.copy_counts[positions]
                missing_counts += later_counts * repeated_counts
        missing_counts %= 1 << 32
        tail_lengths = np.where(missing_counts < wrapped_lengths, missing_counts, 0)
        if wraps:
            tail_lengths += -(-tail_lengths // (policy.seq_len - boundary_count)) * repeated_counts
        return 2 * -(-copy_counts // sample_counts) - (tail_lengths > 0), tail_lengths


class LevelTotals(NamedTuple):
    """The token counts of some documents, by level."""

    document_tokens: Counter[int]
    tail_tokens: Counter[int]

    @classmethod
    def from_documents(
        cls, levels: np.ndarray, token_counts: np.ndarray, tail_lengths: np.ndarray
    ) -> LevelTotals:
        def sum_by_level(values: np.ndarray) -> Counter[int]:
            sums = np.bincount(levels, values)
            return Counter({level: int(sums[level]) for level in np.flatnonzero(sums).tolist()})

        return cls(sum_by_level(token_counts), sum_by_level(tail_lengths * (token_counts > 0)))

    @classmethod
    def from_parts(cls, parts: Iterable[LevelTotals]) -> LevelTotals:
        totals = cls(Counter(), Counter())
        for part in parts:
            totals.document_tokens.update(part.document_tokens)
            totals.tail_tokens.update(part.tail_tokens)
        return totals

    def count_pass_tokens(self, level: int) -> int:
        if level % 2:
            return self.tail_tokens[level]
        return sum(tokens for other, tokens in self.document_tokens.items() if other <= level)

    def iter_passes(self) -> Iterator[tuple[int, int]]:
        """Yield the epoch and the level of each pass, without end. The first level is even."""
        levels = set(self.document_tokens) or {0}
        levels |= {level + level % 2 for level in levels} | {min(levels) // 2 * 2}
        epoch = -1
        for level in sorted(levels):
            epoch += 1 - level % 2
            yield epoch, level
        yield from ((later_epoch, max(levels)) for later_epoch in count(epoch + 1))

    def measure_source(self) -> SourceSize:
        tokens_by_level, (_, first_level) = self.document_tokens, next(self.iter_passes())
        used_count = sum((level + 1) // 2 * tokens for level, tokens in tokens_by_level.items())
        return SourceSize(
            tokens_by_level.total(),
            used_count - self.tail_tokens.total(),
            self.count_pass_tokens(first_level) + self.count_pass_tokens(first_level + 1),
        )


def segment_tails(
    document_indices: np.ndarray,
    lengths: np.ndarray,
    tail_lengths: np.ndarray,
    token_quota: int | None,
    policy: PackingPolicy,
    examples: Ragged | None = None,
) -> tuple[Sequences, Ledger]:
    """Return the sequences of the documents' tails. The other arrays are by document index."""
    examples = examples or Ragged(lengths, np.arange(len(lengths) + 1))
    body_counts = examples.lengths[document_indices]
    indices, body_starts, body_lengths = list_examples(examples, document_indices)
    wrapped_lengths = body_lengths + policy.boundary_token_count
    offsets = lengths_to_offsets(wrapped_lengths)
    following_counts = np.repeat(offsets[np.cumsum(body_counts)], body_counts) - offsets[1:]
    is_example = examples.lengths[indices] > 1
    tail_counts = tail_lengths[indices] - following_counts
    token_counts = tail_counts = np.where(
        is_example, tail_counts.clip(0, wrapped_lengths), tail_counts
    )
    if token_quota is not None:
        clipped_counts = np.diff(lengths_to_offsets(token_counts).clip(max=token_quota))
        rounded_counts = token_counts * (2 * clipped_counts > token_counts)  # whole examples
        token_counts = np.where(is_example, rounded_counts, clipped_counts)
    if policy.boundary_tokens.wraps_each_sequence:
        tail_counts, token_counts = (
            counts - -(-counts // policy.seq_len) * policy.boundary_token_count
            for counts in (tail_counts, token_counts)
        )
        bodies = np.flatnonzero(token_counts > 0)
        sequences, _ = segment_documents(bodies, token_counts[bodies], policy)
        tail_starts = (body_starts + body_lengths - tail_counts)[sequences.document_index]
        sequences = sequences._replace(body_start=sequences.body_start + tail_starts)
    else:
        bare_policy = msgspec.structs.replace(
            policy, boundary_tokens=BoundaryTokens(), separator_id=None
        )
        bodies = np.flatnonzero(token_counts)
        sequences, _ = segment_documents(bodies, token_counts[bodies], bare_policy)
        bodies = sequences.document_index
        sequences = sequences._replace(
            body_start=body_starts[bodies],
            body_length=body_lengths[bodies],
            start=sequences.start + (wrapped_lengths - tail_counts)[bodies],
        )
    sequences = sequences._replace(document_index=indices[sequences.document_index])
    ledger = count_segmented_tokens(sequences, lengths[:0], 0, policy)
    return sequences, replace(
        ledger,
        truncated_tokens=0,
        resumed_documents=len(np.unique(sequences.document_index)) or UNSET,
        resumed_tokens=-ledger.truncated_tokens or UNSET,
    )
