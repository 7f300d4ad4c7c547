"""Plans all rows from the length histogram alone, and looks up each sequence's row in the plan.

Sequences of equal length are numbered in input order. A worker that knows how many sequences of
each length precede its partition can therefore compute its rows without reading other partitions.
"""

from typing import NamedTuple

import numpy as np

from distpack.kernels.arithmetic import ceil_div
from distpack.kernels.hashing import permute_index
from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import kernel
from distpack.kernels.ragged import lengths_to_offsets
from distpack.packing.best_fit import LengthHistogram, PlacementRun, pack_best_fit

# `auto` runs the solver only if best fit exceeds the lower bound by more than both of these.
_AUTO_MAX_GAP_FRACTION = 0.005
_AUTO_MAX_GAP_ROWS = 100
_MAX_SIMPLEX_ITERATIONS = 60_000


class RowLowerBound(NamedTuple):
    """A lower bound on the row count of any packing, and the name of its formula."""

    row_count: int
    name: str


class PlacementTable(NamedTuple):
    """The placement runs of a plan, sorted by length.

    A placement assigns one sequence to one row. Placements are numbered by length, then by run:
    those of run `r` start at `run_starts[r]`.
    """

    lengths: np.ndarray
    first_runs: np.ndarray  # per length, followed by the number of runs
    run_starts: np.ndarray  # per run, followed by the number of placements
    first_rows: np.ndarray  # per run
    row_counts: np.ndarray  # per run


class Plan(NamedTuple):
    row_count: int
    lower_bound: RowLowerBound
    method: str
    placements: PlacementTable | None = None  # only for a plan built from a histogram


def compute_token_bound(token_count: int, seq_len: int) -> RowLowerBound:
    return RowLowerBound(ceil_div(token_count, seq_len), "tokens / row length")


def _compute_martello_toth_bound(histogram: LengthHistogram, seq_len: int) -> RowLowerBound:
    """Return Martello and Toth's bound L2.

    Each sequence longer than `seq_len / 2` needs a separate row. For each length `a`, sequences
    with lengths in `[a, seq_len / 2]` cannot join one longer than `seq_len - a`, so they must fit
    into the free space beside the other long sequences, or into additional rows.
    """
    lengths, counts = histogram
    sequence_offsets = lengths_to_offsets(counts)
    token_offsets = lengths_to_offsets(lengths * counts)
    first_long = int(np.searchsorted(lengths, seq_len // 2, "right"))
    first_exclusive = np.searchsorted(lengths, seq_len - lengths[:first_long], "right")
    free_tokens = (sequence_offsets[first_exclusive] - sequence_offsets[first_long]) * seq_len
    free_tokens -= token_offsets[first_exclusive] - token_offsets[first_long]
    short_tokens = token_offsets[first_long] - token_offsets[:first_long]
    excess_tokens = int((short_tokens - free_tokens).max(initial=0))
    long_count = int(sequence_offsets[-1] - sequence_offsets[first_long])
    return RowLowerBound(long_count + ceil_div(excess_tokens, seq_len), "Martello-Toth")


def compute_lower_bound(
    histogram: LengthHistogram, seq_len: int, max_sequences: int | None
) -> RowLowerBound:
    sequence_bound = ceil_div(int(histogram.counts.sum()), max_sequences or seq_len)
    bounds = [
        compute_token_bound(histogram.token_count, seq_len),
        _compute_martello_toth_bound(histogram, seq_len),
        RowLowerBound(sequence_bound, "sequences / max sequences per row"),
    ]
    return max(bounds, key=lambda bound: bound.row_count)


def _build_placement_table(runs: list[PlacementRun], lengths: np.ndarray) -> PlacementTable:
    run_table = np.array(runs, np.int64).reshape(-1, 4)
    run_table = run_table[np.argsort(run_table[:, 0], kind="stable")]
    run_lengths, first_rows, row_counts, copies = run_table.T.copy()
    first_runs = np.append(np.searchsorted(run_lengths, lengths), len(run_lengths))
    run_starts = lengths_to_offsets(row_counts * copies)
    return PlacementTable(lengths, first_runs, run_starts, first_rows, row_counts)


def build_plan(
    histogram: LengthHistogram, seq_len: int, strategy: str, max_sequences: int | None
) -> Plan:
    """Plan with best fit, then improve the plan with the cutting-stock solver per `strategy`."""
    lower_bound, method = compute_lower_bound(histogram, seq_len, max_sequences), "best-fit"
    max_sequences = min(max_sequences or seq_len, seq_len)
    runs, row_count = pack_best_fit(histogram, seq_len, max_sequences, [], 0)
    if strategy == "optimal":
        max_gap, grid_size, max_iterations = 0.0, 1024, _MAX_SIMPLEX_ITERATIONS
    else:
        max_gap = max(row_count * _AUTO_MAX_GAP_FRACTION, _AUTO_MAX_GAP_ROWS)
        grid_size, max_iterations = 512, min(5000 + row_count // 8, _MAX_SIMPLEX_ITERATIONS)
    if strategy != "best-fit" and row_count - lower_bound.row_count > max_gap:
        from distpack.packing.cutting_stock import solve_cutting_stock

        solver_runs, solver_row_count, solver_bound = solve_cutting_stock(
            histogram, seq_len, max_sequences, grid_size, max_iterations
        )
        if solver_bound > lower_bound.row_count:
            lower_bound = RowLowerBound(solver_bound, "linear program")
        if solver_row_count < row_count:
            runs, row_count, method = solver_runs, solver_row_count, "cutting stock"
    return Plan(row_count, lower_bound, method, _build_placement_table(runs, histogram.lengths))


@kernel
def _look_up_rows(
    table: PlacementTable,
    length_indices: np.ndarray,
    assigned_counts: np.ndarray,
    seed: int,
    lengths: np.ndarray,
    row_indices: np.ndarray,
) -> None:
    for i in range(len(lengths)):
        length_index = length_indices[ix(lengths[i])]
        low, high = table.first_runs[ix(length_index)], table.first_runs[ix(length_index + 1)]
        first_placement, placement = table.run_starts[ix(low)], assigned_counts[ix(length_index)]
        assigned_counts[ix(length_index)] += 1
        if seed >= 0:
            placement = permute_index(
                placement, table.run_starts[ix(high)] - first_placement, seed ^ lengths[i] << 32
            )
        placement += first_placement
        while high - low > 1:
            middle = (low + high) >> 1
            low, high = (
                (middle, high) if table.run_starts[ix(middle)] <= placement else (low, middle)
            )
        row_offset = ix(placement - table.run_starts[ix(low)]) % ix(table.row_counts[ix(low)])
        row_indices[i] = table.first_rows[ix(low)] + np.int64(row_offset)


def assign_planned_rows(
    plan: Plan,
    lengths: np.ndarray,
    preceding_histogram: LengthHistogram | None = None,
    seed: int | None = None,
) -> np.ndarray:
    """Return the row index of each sequence.

    `preceding_histogram` counts the sequences of the plan that precede `lengths`. With a `seed`,
    the placements of each length are permuted.
    """
    assert plan.placements is not None
    table = PlacementTable(*(np.require(array, np.int64, ["C", "W"]) for array in plan.placements))
    length_indices = np.zeros(int(table.lengths.max(initial=0)) + 1, np.int64)
    length_indices[table.lengths] = np.arange(len(table.lengths))
    assigned_counts = np.zeros(len(table.lengths), np.int64)
    if preceding_histogram is not None:
        assigned_counts[length_indices[preceding_histogram.lengths]] = preceding_histogram.counts
    row_indices = np.empty(len(lengths), np.int64)
    lengths = np.require(lengths, np.int64, ["C", "W"])
    _look_up_rows(
        table, length_indices, assigned_counts, -1 if seed is None else seed, lengths, row_indices
    )
    return row_indices
