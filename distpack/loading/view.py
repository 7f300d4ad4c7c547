"""A batch of rows as 17 named arrays, each computed on first access."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from distpack.errors import DistpackError
from distpack.formats.chunks import IGNORE_INDEX
from distpack.kernels.ragged import get_indices_within_lists, lengths_to_offsets
from distpack.loading.dataset import InMemoryRows, PackedDataset, Row
from distpack.loading.fields import concatenate_row_fields
from distpack.loading.masking import MaskedTokens, mask_tokens
from distpack.loading.objectives import Canaries, Masking, Objective
from distpack.loading.ports import (
    NO_PARENT,
    PADDING_ROW_INDEX,
    ROOT,
    TrainingViewPort,
    find_invariant_violations,
)
from distpack.loading.segments import Segments, find_segments

_ROWS_PER_SCAN = 64  # bounds the memory of a pass over a whole global batch


def _build_records(**columns: Any) -> np.ndarray:
    arrays = np.broadcast_arrays(*columns.values())
    records = np.empty(arrays[0].shape, [(name, a.dtype) for name, a in zip(columns, arrays)])
    for name, array in zip(columns, arrays):
        records[name] = array
    return records


@dataclass
class GlobalBatch:
    """The rows of one optimizer step on all ranks, and the settings that they are trained with."""

    dataset: PackedDataset | InMemoryRows
    row_indices: np.ndarray
    objective: Objective  # with every coefficient set
    masking: Masking | None = None
    canaries: Canaries = Canaries()
    epoch: int = 0
    step: int = 0
    seed: int = 0
    loss_scale: float = 1
    denominators: np.ndarray | None = None  # one for each loss term; counted on first use
    fetched_rows: dict[int, Row] | None = None  # by row index; the dataset has any others

    def scan_rows(self) -> np.ndarray:
        """Read every row once to set `denominators`, and return each row's attention cost."""
        parts = TrainingView(self, self.row_indices).split(_ROWS_PER_SCAN)
        counts, costs = zip(*((part.term_counts, part.attention_costs) for part in parts))
        self.denominators = np.hstack(counts).sum(axis=1)
        return np.concatenate(costs)

    @cached_property
    def sequence_count(self) -> int:
        """The number of sequences on all ranks, which is the denominator of a mean over them."""
        assert isinstance(self.dataset, PackedDataset)
        return self.dataset.count_sequences(self.row_indices)

    def get_denominators(self, view: TrainingView) -> np.ndarray:
        """Return each term's count in the global batch, reusing `view` if it holds every row."""
        if self.denominators is None:
            if np.count_nonzero(view.row_indices >= 0) == len(self.row_indices):
                self.denominators = view.term_counts.sum(axis=1)
            else:
                self.scan_rows()
        assert self.denominators is not None
        return self.denominators


class TrainingView:
    """Some rows of a global batch, as the arrays that `TrainingViewPort` names.

    `view.token_ids`, `view["token_ids"]` and `view[TrainingViewPort.TOKEN_IDS]` are the same
    array. Per-token ports have the shape `view.shape`, which is (rows, seq_len).
    """

    def __init__(self, global_batch: GlobalBatch, row_indices: np.ndarray) -> None:
        self.global_batch, self.row_indices = global_batch, row_indices
        self.shape = len(row_indices), global_batch.dataset.seq_len

    def __getitem__(self, port: str) -> np.ndarray:
        return getattr(self, TrainingViewPort(port))

    def __len__(self) -> int:
        return len(self.row_indices)

    @property
    def rows(self) -> np.ndarray:
        """Each row's index in the dataset, or -1 for a padding row, as in `selection`."""
        return self.row_indices

    @property
    def loss_scale(self) -> float:
        """The factor on the loss that cancels the averaging of gradients over ranks."""
        return self.global_batch.loss_scale

    def to_dict(self) -> dict[str, np.ndarray]:
        """Return every port by name."""
        return {port.value: self[port] for port in TrainingViewPort.ALL}

    def split(self, rows: int) -> Iterator[TrainingView]:
        """Split the view into micro-batches, whose losses add up to the loss of this view.

        Args:
            rows: The maximum number of rows in a micro-batch.

        Raises:
            DistpackError: If `rows` is less than 1.
        """
        if rows < 1:
            raise DistpackError(f"rows must be at least 1, got {rows!r}.")
        starts = range(0, len(self), rows)
        return (TrainingView(self.global_batch, self.row_indices[i : i + rows]) for i in starts)

    def canary_view(self) -> TrainingView:
        """Return a view of the canary rows, which are the same at every step.

        Raises:
            DistpackError: If the output has no validation split.
        """
        dataset, row_indices = self.global_batch.dataset.validation_dataset, self.canaries["row"]
        if dataset is None:
            raise DistpackError("Canaries are validation rows. Pack with --validation.")
        batch = replace(
            self.global_batch, dataset=dataset, row_indices=row_indices, fetched_rows=None
        )
        return TrainingView(
            replace(batch, epoch=0, step=0, loss_scale=1, denominators=None), row_indices
        )

    def validate(self) -> None:
        """Check the invariants between the ports.

        Raises:
            DistpackError: If any is violated.
        """
        if violations := find_invariant_violations(self.to_dict()):
            raise DistpackError(f"The training view is invalid: {'; '.join(violations)}.")

    @cached_property
    def _stored_rows(self) -> dict[int, Row]:
        """The dataset's rows by their index in this view, without the padding rows."""
        dataset, indices = self.global_batch.dataset, enumerate(self.row_indices.tolist())
        fetched_rows = self.global_batch.fetched_rows or {}
        return {
            i: fetched_rows.get(row_index) or dataset[row_index]
            for i, row_index in indices
            if row_index != PADDING_ROW_INDEX
        }

    @cached_property
    def sequence_padding(self) -> np.ndarray:
        """The number of tokens that `sequence_multiple` added after each sequence."""
        rows = self._stored_rows.values()
        padding = (row.get("seq_padding", 0 * row["seq_lengths"]) for row in rows)
        return np.concatenate([np.zeros(0, np.int64), *padding])

    def _pad_column(self, column: str, padding_value: int) -> np.ndarray:
        padded = np.full(self.shape, padding_value, np.int64)
        for index, row in self._stored_rows.items():
            values = row.get(column, row["input_ids"])
            padded[index, : len(values)] = values
        return padded

    def expand_segments(self, segment_values: np.ndarray) -> np.ndarray:
        """Repeat one value for each segment at all of that segment's token positions."""
        return np.repeat(segment_values, self.segments.lengths).reshape(self.shape)

    def expand_sequences(self, sequence_values: np.ndarray, padding_value: float) -> np.ndarray:
        """Repeat one value for each sequence at all of that sequence's token positions."""
        values = np.append(sequence_values, padding_value)
        return self.expand_segments(values[self.segments.sequence_indices])

    def expand_answers(self, answer_values: np.ndarray, padding_value: float) -> np.ndarray:
        """Repeat `answer_values[sequence, answer]` at all of that answer's token positions."""
        values = np.pad(answer_values, (0, 1), constant_values=padding_value)
        segments = self.segments
        return self.expand_segments(values[segments.sequence_indices, segments.branch_ids])

    @cached_property
    def fields(self) -> dict[str, np.ndarray]:
        """The values of `--keep-fields` by name, with one item for each entry of `roster_rows`."""
        field_types = self.global_batch.dataset.field_types
        answer_count = self.segments.answer_count
        return concatenate_row_fields(self._stored_rows.values(), field_types, answer_count)

    @cached_property
    def segments(self) -> Segments:
        has_branches = self.global_batch.dataset.task == "preference"
        return find_segments(
            self.roster_rows, self.shape, self.branch_ids if has_branches else None
        )

    @cached_property
    def original_ids(self) -> np.ndarray:
        """`token_ids` before masking."""
        return self._pad_column("input_ids", self.global_batch.dataset.pad_id)

    def _build_labels(self) -> np.ndarray:
        labels = self._pad_column("labels", IGNORE_INDEX)
        if self.sequence_padding.any():  # text rows have no labels that would mark it
            labels[self.expand_segments(self.segments.sequence_indices < 0)] = IGNORE_INDEX
        return labels

    @cached_property
    def targets(self) -> np.ndarray:
        """Unshifted labels: each trained token that has a parent to be predicted from."""
        labels, segments = self._build_labels(), self.segments
        labels.ravel()[segments.starts[segments.prompt_lengths == 0]] = IGNORE_INDEX
        return labels

    @cached_property
    def _masked_tokens(self) -> MaskedTokens:
        batch, seq_len = self.global_batch, self.shape[1]
        if batch.masking is None:
            false = np.zeros(self.shape, bool)
            return MaskedTokens(self.original_ids, false.astype(np.float32), false, false, false)
        assert isinstance(batch.dataset, PackedDataset)
        token_keys = self.row_indices[:, None] * seq_len + np.arange(seq_len)
        document_offsets = self.expand_sequences(self.roster_rows["offset"], -1)
        return mask_tokens(
            batch.masking,
            batch.dataset,
            self.original_ids,
            self._build_labels() != IGNORE_INDEX,
            token_keys=token_keys,
            sequence_keys=token_keys - self.source_slots + document_offsets,
            seed=batch.seed,
            epoch=batch.epoch,
        )

    @cached_property
    def _next_token_segments(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether each segment is in the autoregressive term, and in the retention term."""
        is_replay = self.global_batch.dataset.is_replay_source[self.roster_rows["source"]]
        is_replay = np.append(is_replay, False)[self.segments.sequence_indices]
        is_preferred = self.segments.branch_ids <= 0
        return is_preferred & ~is_replay, is_preferred & is_replay

    def _shift_targets(self, is_included: np.ndarray) -> np.ndarray:
        labels = np.full(self.shape, IGNORE_INDEX)
        is_included = self.expand_segments(is_included)
        np.copyto(labels[:, :-1], self.targets[:, 1:], where=is_included[:, 1:])
        return labels

    def _sum_by_row(self, segment_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.segments.starts // self.shape[1], segment_values, len(self))

    @property
    def attention_costs(self) -> np.ndarray:
        """For each row, n² for each sequence of n tokens, with a shared prompt counted once."""
        segments = self.segments
        costs = segments.lengths * (segments.lengths + 2 * segments.prompt_lengths)
        return self._sum_by_row(costs * (segments.sequence_indices >= 0))

    @cached_property
    def term_counts(self) -> np.ndarray:
        """What each row adds to each term's denominator, with the shape (terms, rows)."""
        segments = self.segments
        if any("labels" in row for row in self._stored_rows.values()):
            is_target = (self.targets != IGNORE_INDEX).ravel()
            target_counts = np.add.reduceat(is_target, segments.starts, dtype=np.int32)
        else:  # every token but a sequence's first is trained, so no token need be read
            target_counts = segments.lengths - (segments.prompt_lengths == 0)
            target_counts *= segments.sequence_indices >= 0
        is_autoregressive, is_retention = self._next_token_segments
        masked_counts = np.zeros(len(self))
        if self.global_batch.masking:
            masked_counts = self._masked_tokens.is_counted.sum(axis=1)
        counts = [
            self._sum_by_row(target_counts * is_autoregressive),
            masked_counts,
            self._sum_by_row(target_counts * is_retention),
            self._sum_by_row(segments.branch_ids == 0),
        ]
        return np.array(counts, np.int64)

    @cached_property
    def selection(self) -> np.ndarray:
        batch = self.global_batch
        return _build_records(
            row=self.row_indices, epoch=batch.epoch, step=batch.step, seed=batch.seed
        )

    @cached_property
    def roster_rows(self) -> np.ndarray:
        rows = self._stored_rows

        def concatenate_column(column: str) -> np.ndarray:
            return np.concatenate([np.zeros(0, np.int64), *(row[column] for row in rows.values())])

        counts = np.array([len(row["seq_lengths"]) for row in rows.values()], np.int64)
        lengths = concatenate_column("seq_lengths")
        offsets = lengths_to_offsets(lengths)
        origin_fields = "source", "file", "record", "offset"
        return _build_records(
            row=np.repeat(np.array(list(rows), np.int64), counts),
            start=offsets[:-1] - np.repeat(offsets[lengths_to_offsets(counts)[:-1]], counts),
            length=lengths - self.sequence_padding,
            **{name: concatenate_column(f"seq_{name}") for name in origin_fields},
        )

    @cached_property
    def objective(self) -> np.ndarray:
        return np.array(astuple(self.global_batch.objective), np.float32)

    @cached_property
    def objective_groups(self) -> np.ndarray:
        member_counts = np.count_nonzero(self.term_counts, axis=1)
        return _build_records(
            kind=np.arange(len(member_counts)),
            denominator=self.global_batch.get_denominators(self),
            member_offset=lengths_to_offsets(member_counts)[:-1],
            member_count=member_counts,
        )

    @cached_property
    def objective_group_members(self) -> np.ndarray:
        return np.nonzero(self.term_counts)[1]

    @cached_property
    def canaries(self) -> np.ndarray:
        row_count, min_retained, max_drift = astuple(self.global_batch.canaries)
        row_count = min(row_count, len(self.global_batch.dataset.validation_dataset or ()))
        return _build_records(
            row=np.arange(row_count), min_retained=min_retained, max_drift=max_drift
        )

    @cached_property
    def token_ids(self) -> np.ndarray:
        return self._masked_tokens.token_ids if self.global_batch.masking else self.original_ids

    @cached_property
    def mask_labels(self) -> np.ndarray:
        return np.where(self._masked_tokens.is_target, self.original_ids, IGNORE_INDEX)

    @cached_property
    def mask_weights(self) -> np.ndarray:
        return self._masked_tokens.weights

    @cached_property
    def autoregressive_labels(self) -> np.ndarray:
        return self._shift_targets(self._next_token_segments[0])

    @cached_property
    def retention_labels(self) -> np.ndarray:
        return self._shift_targets(self._next_token_segments[1])

    @cached_property
    def branch_labels(self) -> np.ndarray:
        return np.where(self.branch_ids >= 0, self.targets, IGNORE_INDEX)

    @cached_property
    def branch_ids(self) -> np.ndarray:
        if self.global_batch.dataset.task != "preference":
            return np.full(self.shape, -1)
        return self._pad_column("branch_ids", -1)

    @cached_property
    def source_slots(self) -> np.ndarray:
        shifts = self.expand_sequences(self.roster_rows["offset"] - self.roster_rows["start"], 0)
        is_token = self.expand_segments(self.segments.sequence_indices >= 0)
        return np.where(is_token, np.arange(self.shape[1]) + shifts, -1)

    @cached_property
    def logical_positions(self) -> np.ndarray:
        positions = get_indices_within_lists(self.segments.lengths).reshape(self.shape)
        if self.segments.prompt_lengths.any():
            positions += self.expand_segments(self.segments.prompt_lengths)
        return positions

    @cached_property
    def kinds(self) -> np.ndarray:
        is_token = self.expand_segments(self.segments.sequence_indices >= 0)
        return is_token.astype(np.int8) + self._masked_tokens.is_masked

    @cached_property
    def parents(self) -> np.ndarray:
        segments, seq_len = self.segments, self.shape[1]
        parents = np.tile(np.arange(-1, seq_len - 1), (len(self), 1))
        prompt_ends = segments.prompt_starts % seq_len + segments.prompt_lengths - 1
        parents.ravel()[segments.starts] = np.where(segments.prompt_lengths > 0, prompt_ends, ROOT)
        parents[self.expand_segments(segments.sequence_indices < 0)] = NO_PARENT
        return parents
