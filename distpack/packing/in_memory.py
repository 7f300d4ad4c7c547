"""Packing of data that fits in memory, without Ray."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distpack.config import (
    MAX_SEQ_LEN,
    InputConfig,
    Overflow,
    PackingConfig,
    Strategy,
    validate_row_settings,
)
from distpack.config.conversion import convert_settings
from distpack.errors import DistpackError
from distpack.formats.boundary_tokens import BoundaryTokens
from distpack.formats.stats import Ledger, PackingStats
from distpack.kernels.ragged import Ragged, lengths_to_offsets
from distpack.packing.best_fit import LengthHistogram, pack_best_fit
from distpack.packing.segmentation import (
    PackingPolicy,
    TokenColumn,
    filter_and_segment_documents,
    gather_tokens,
)
from distpack.packing.strategies import build_strategy
from distpack.runtime.progress import format_count


def _parse_policy(seed: int, separator_id: int | None = None, **settings: Any) -> PackingPolicy:
    """Validate keyword arguments like the settings of a job, and return their policy."""
    settings = {
        name: value.item() if isinstance(value, np.integer) else value
        for name, value in settings.items()
    }
    packing = convert_settings(settings, PackingConfig)
    validate_row_settings(packing)
    seed = convert_settings({"seed": seed}, InputConfig).seed
    return PackingPolicy.from_config(packing, BoundaryTokens(), separator_id, seed)


def _validate_lengths(lengths: ArrayLike, max_length: int) -> np.ndarray:
    array = np.asarray(lengths)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
        raise DistpackError(
            "lengths must be a one-dimensional sequence of integers, "
            f"got shape {array.shape} and dtype {array.dtype}."
        )
    if len(array) and not 1 <= array.min() <= array.max() <= max_length:
        index = int(np.argmax((array < 1) | (array > max_length)))
        raise DistpackError(
            f"lengths[{index}] must be in [1, {max_length}], got {array[index]}. Remove it, or use "
            "SequencePacker, which segments long sequences and drops empty ones."
        )
    return array.astype(np.int64, copy=False)


def plan_rows(
    lengths: ArrayLike,
    seq_len: int,
    *,
    strategy: Strategy = "auto",
    max_sequences: int | None = None,
    seed: int = 0,
) -> NDArray[np.int64]:
    """Assign each sequence to a row, given only the lengths.

    Args:
        lengths: The token count of each sequence, from 1 to `seq_len`.
        seq_len: The maximum number of tokens in a row.
        strategy: The packing strategy. `"concat"` is not supported.
        max_sequences: The maximum number of sequences in a row, or `None` for no limit.
        seed: The seed of the `"random"` strategy.

    Returns:
        The row index of each sequence. The indices are consecutive from 0, and are not shuffled.

    Raises:
        DistpackError: If a length or a setting is invalid, or `strategy` is `"concat"`.
    """
    policy = _parse_policy(seed, seq_len=seq_len, strategy=strategy, max_sequences=max_sequences)
    return build_strategy(policy).assign_rows(_validate_lengths(lengths, seq_len))


@dataclass(frozen=True)
class PackedRows:
    """The result of `SequencePacker.pack`. Its `len` is the number of rows.

    Attributes:
        input_ids: The token ids of each row, without padding.
        seq_lengths: For each row, the length of each sequence.
        documents: For each row, the index of each sequence's input document.
        offsets: For each row, the token offset of each sequence in its document.
        document_lengths: The length of each input document.
        stats: The packing statistics.
        ledger: The counts of input, dropped, truncated and packed documents and tokens.
    """

    input_ids: list[list[int]]
    seq_lengths: list[list[int]]
    documents: list[list[int]]
    offsets: list[list[int]]
    document_lengths: list[int]
    stats: PackingStats
    ledger: Ledger

    def __len__(self) -> int:
        return len(self.input_ids)


class SequencePacker:
    """Packs lists of token ids in memory, with the algorithms of `distpack pack`.

    Args:
        seq_len: The maximum number of tokens in a row.
        strategy: The packing strategy.
        max_sequences: The maximum number of sequences in a row, or `None` for no limit.
        min_length: Documents with fewer tokens are dropped.
        separator: A token id to append to each document.
        overflow: The handling of documents that are longer than `seq_len`.
        seed: The seed of the `"random"` strategy.

    Raises:
        DistpackError: If a setting is invalid.
    """

    def __init__(
        self,
        seq_len: int,
        *,
        strategy: Strategy = "auto",
        max_sequences: int | None = None,
        min_length: int = 1,
        separator: int | None = None,
        overflow: Overflow = "split",
        seed: int = 0,
    ) -> None:
        self._policy = _parse_policy(
            seed,
            separator,
            seq_len=seq_len,
            strategy=strategy,
            max_sequences=max_sequences,
            min_length=min_length,
            overflow=overflow,
        )

    def pack(self, documents: Sequence[Sequence[int]]) -> PackedRows:
        """Pack documents into rows.

        Args:
            documents: The token ids of each document.

        Returns:
            The rows, with the origin of each sequence and the statistics.

        Raises:
            DistpackError: If `overflow` is `"error"` and a document does not fit in a row.
        """
        policy, input_ids = self._policy, Ragged.from_lists(documents, np.int64)
        lengths = input_ids.lengths
        zeros = np.zeros_like(lengths)
        segmented = filter_and_segment_documents(np.arange(len(lengths)), lengths, zeros, policy)
        ledger = segmented.filter_ledger + segmented.segmentation_ledger
        if policy.overflow == "error" and ledger.long_documents:
            raise DistpackError(
                f"seq_len={policy.seq_len} is too small for "
                f"{format_count(ledger.long_documents, 'document')}; the longest has "
                f"{format_count(int(lengths.max()), 'token')}. "
                "Set overflow to 'split', 'truncate' or 'drop'."
            )
        sequences, row_indices = build_strategy(policy).pack_sequences(segmented.sequences)
        sequences = sequences.take(np.argsort(row_indices, kind="stable"))
        column = TokenColumn([input_ids.values], zeros, input_ids.offsets)
        tokens = gather_tokens(policy, "input_ids", column, sequences)
        row_offsets = lengths_to_offsets(np.bincount(row_indices))
        excluded_count = ledger.dropped_documents + ledger.truncated_documents
        return PackedRows(
            input_ids=Ragged(tokens.values, tokens.offsets[row_offsets]).tolist(),
            seq_lengths=Ragged(sequences.length, row_offsets).tolist(),
            documents=Ragged(sequences.document_index, row_offsets).tolist(),
            offsets=Ragged(sequences.offset, row_offsets).tolist(),
            document_lengths=lengths.tolist(),
            stats=PackingStats(
                total_sequences=len(row_indices) + excluded_count,
                packed_sequences=len(row_indices),
                num_packed_sequences=len(row_offsets) - 1,
                tokens=len(tokens.flat),
                seq_len=policy.seq_len,
            ),
            ledger=replace(
                ledger,
                records=input_ids.size,
                documents=input_ids.size,
                tokens=len(input_ids.flat),
                packed_documents=int((sequences.offset == 0).sum()),
                packed_tokens=len(tokens.flat),
            ),
        )

    @staticmethod
    def unpack(packed: PackedRows) -> list[list[int]]:
        """Reconstruct the documents from packed rows.

        Args:
            packed: The result of `pack`.

        Returns:
            The documents in input order, without separators. A dropped document is an empty list,
            and a truncated document lacks its truncated tokens.
        """
        segments = []
        for row_ids, lengths, document_indices, offsets in zip(
            packed.input_ids, packed.seq_lengths, packed.documents, packed.offsets
        ):
            start = 0
            for length, document_index, offset in zip(lengths, document_indices, offsets):
                segments.append((document_index, offset, row_ids[start : start + length]))
                start += length
        documents: list[list[int]] = [[] for _ in packed.document_lengths]
        for document_index, offset, token_ids in sorted(segments):
            remaining_length = max(packed.document_lengths[document_index] - offset, 0)
            documents[document_index] += token_ids[:remaining_length]
        return documents

    @staticmethod
    def suggest_seq_len(
        lengths: ArrayLike, *, length_quantile: float = 0.99, efficiency: float = 0.98
    ) -> int:
        """Suggest a `seq_len` for sequences of the given lengths.

        Args:
            lengths: The token count of each sequence.
            length_quantile: The minimum fraction of the sequences that must fit in one row.
            efficiency: The target fraction of non-padding tokens under best fit.

        Returns:
            The smallest power of two that satisfies `length_quantile`, doubled up to twice if
            that reaches `efficiency`. The result is at most 2**20.

        Raises:
            DistpackError: If `lengths` is empty or contains an invalid length.
        """
        array = _validate_lengths(lengths, 1 << 62)
        if not len(array):
            raise DistpackError("lengths is empty. Pass at least one length.")
        required_length = int(np.quantile(array, length_quantile, method="inverted_cdf"))
        min_seq_len = min(1 << (required_length - 1).bit_length(), MAX_SEQ_LEN)
        for seq_len in (min_seq_len, 2 * min_seq_len, 4 * min_seq_len):
            if seq_len <= MAX_SEQ_LEN:
                histogram = LengthHistogram.from_lengths(np.minimum(array, seq_len))
                _, row_count = pack_best_fit(histogram, seq_len, seq_len, [], 0)
                if histogram.token_count >= efficiency * row_count * seq_len:
                    return seq_len
        return min_seq_len
