"""Near-optimal packing: the cutting-stock linear program, solved by column generation.

Lengths are rounded up to sizes on a grid of at most `grid_size` steps. The linear program selects
the number of rows for each pattern of sizes; a knapsack over its dual prices generates improving
patterns. The solution is rounded down and filled with the actual lengths, and best fit packs the
remaining sequences. The budget is counted in simplex iterations, so the result does not depend on
wall-clock time.
"""

import math
from collections import Counter

import highspy
import numpy as np

from distpack.kernels.jit import kernel
from distpack.packing.best_fit import LengthHistogram, PlacementRun, RowRange, pack_best_fit

_MAX_KNAPSACK_LAYERS = 32  # a higher `max_sequences` is enforced by raising the minimum size
_MAX_ROUNDS = 400
_TOLERANCE = 1e-7
_SOLVER_OPTIONS = {"output_flag": False, "presolve": "off", "simplex_strategy": 4}

type Pattern = tuple[tuple[int, int], ...]  # (size index, copies) pairs


@kernel
def _solve_knapsack(
    sizes: np.ndarray, prices: np.ndarray, values: np.ndarray, last_items: np.ndarray
) -> None:
    """Set `values[n, capacity]` to the maximum total price of at most `n` items.

    `last_items` receives the size index of the last item. With one layer, `n` is unlimited.
    """
    for layer in range(min(1, len(values) - 1), len(values)):
        previous_layer = max(layer - 1, 0)
        for size_index in range(len(sizes)):
            for capacity in range(sizes[size_index], values.shape[1]):
                value = values[previous_layer, capacity - sizes[size_index]] + prices[size_index]
                if value > values[layer, capacity] + 1e-12:
                    values[layer, capacity], last_items[layer, capacity] = value, size_index


def _find_improving_patterns(
    sizes: np.ndarray, prices: np.ndarray, capacity: int, max_items: int | None
) -> tuple[list[Pattern], float]:
    """Return each size's best pattern if its value exceeds 1 row, and the maximum value."""
    values = np.zeros((max_items or 1, capacity + 1))
    last_items = np.full(values.shape, -1, np.int64)
    if max_items != 1:
        _solve_knapsack(sizes, prices, values, last_items)
    pattern_values = prices + values[-1, capacity - sizes]
    patterns, size_list = [], sizes.tolist()
    for size_index in np.flatnonzero(pattern_values > 1 + _TOLERANCE).tolist():
        copies: Counter[int] = Counter()
        layer, free_capacity = len(values), capacity
        while size_index >= 0:
            copies[size_index] += 1
            layer = max(layer - 1, 0)
            free_capacity -= size_list[size_index]
            size_index = last_items.item(layer, free_capacity)
        patterns.append(tuple(sorted(copies.items())))
    return patterns, float(pattern_values.max())


def _solve_linear_program(
    sizes: np.ndarray, demand: np.ndarray, capacity: int, max_items: int | None, max_iterations: int
) -> tuple[list[tuple[Pattern, float]], float]:
    """Return the fractional row count of each pattern, and a lower bound on their sum."""
    solver = highspy.Highs()
    for option, value in _SOLVER_OPTIONS.items():
        solver.setOptionValue(option, value)
    scale = max(float(demand.max()) / 1e4, 1.0)
    solver.addRows(len(sizes), demand / scale, np.full(len(sizes), np.inf), 0, [], [], [])
    # A zero-cost column lets each size replace the next smaller one, which stabilizes the prices.
    for index in range(1, len(sizes)):
        solver.addCol(0, 0, np.inf, 2, np.array([index - 1, index]), np.array([1.0, -1.0]))
    added_patterns: dict[Pattern, None] = {}
    new_patterns: list[Pattern] = [
        ((size_index, min(capacity // size, max_items or capacity)),)
        for size_index, size in enumerate(sizes.tolist())
    ]
    lower_bound, iteration_count = 0.0, 0
    for _ in range(_MAX_ROUNDS):
        for pattern in new_patterns:
            added_patterns[pattern] = None
            indices, copies = zip(*pattern)
            solver.addCol(1, 0, np.inf, len(indices), np.array(indices), np.array(copies, float))
        solver.run()
        solution, info = solver.getSolution(), solver.getInfo()
        prices = np.maximum(solution.row_dual, 0.0)
        patterns, max_value = _find_improving_patterns(sizes, prices, capacity, max_items)
        lower_bound = max(lower_bound, float(prices @ demand) / max(max_value, 1.0))
        new_patterns = [
            pattern for pattern in dict.fromkeys(patterns) if pattern not in added_patterns
        ]
        iteration_count += info.simplex_iteration_count
        gap = info.objective_function_value * scale - lower_bound
        has_converged = not new_patterns or gap < max(0.1, 1e-5 * lower_bound)
        if has_converged or iteration_count >= max_iterations:
            break
    row_counts = (np.array(solution.col_value[len(sizes) - 1 :]) * scale).tolist()
    used_patterns = [
        (pattern, row_count)
        for pattern, row_count in zip(added_patterns, row_counts)
        if row_count > 0
    ]
    return used_patterns, lower_bound


def _fill_reservations(
    reservations: list[tuple[int, int, int]], histogram: LengthHistogram, size_indices: np.ndarray
) -> tuple[list[PlacementRun], LengthHistogram]:
    """Assign to each (size index, first row, row count) the longest sequences that fit that size.

    Return the placement runs and the histogram of the unassigned sequences.
    """
    lengths, remaining_counts = histogram.lengths.tolist(), histogram.counts.tolist()
    size_index_list, length_index = size_indices.tolist(), len(lengths) - 1
    runs: list[PlacementRun] = []
    for size_index, first_row, row_count in sorted(reservations, reverse=True):
        while row_count and length_index >= 0:
            if size_index_list[length_index] > size_index or not remaining_counts[length_index]:
                length_index -= 1
                continue
            used_rows = min(row_count, remaining_counts[length_index])
            runs.append((lengths[length_index], first_row, used_rows, 1))
            first_row += used_rows
            row_count -= used_rows
            remaining_counts[length_index] -= used_rows
    return runs, LengthHistogram(histogram.lengths, np.array(remaining_counts))


def _compact_rows(
    runs: list[PlacementRun], row_count: int, seq_len: int
) -> tuple[list[PlacementRun], list[RowRange]]:
    """Renumber the rows to exclude empty ones. Return the updated runs and the row ranges."""
    run_table = np.array(runs, np.int64).reshape(-1, 4)
    start_rows, end_rows = run_table[:, 1], run_table[:, 1] + run_table[:, 2]
    # Rows between two consecutive run boundaries have identical contents.
    boundaries = np.unique(np.concatenate([[0, row_count], start_rows, end_rows]))
    start_indices = np.searchsorted(boundaries, start_rows)
    end_indices = np.searchsorted(boundaries, end_rows)
    lengths_and_copies = run_table[:, ::3]
    deltas = np.zeros((len(boundaries), 2), np.int64)
    np.add.at(deltas, start_indices, lengths_and_copies)
    np.subtract.at(deltas, end_indices, lengths_and_copies)
    token_counts, sequence_counts = np.cumsum(deltas, axis=0)[:-1].T
    range_sizes = np.diff(boundaries) * (sequence_counts > 0)
    first_rows = np.cumsum(range_sizes) - range_sizes
    run_table[:, 1] = first_rows[start_indices]
    ranges = np.stack([seq_len - token_counts, first_rows, range_sizes, sequence_counts], axis=1)
    ranges = ranges[range_sizes > 0]
    return [tuple(run) for run in run_table.tolist()], [tuple(row) for row in ranges.tolist()]  # type: ignore[misc]


def solve_cutting_stock(
    histogram: LengthHistogram,
    seq_len: int,
    max_sequences: int,
    grid_size: int,
    max_iterations: int,
) -> tuple[list[PlacementRun], int, int]:
    """Return the placement runs, their row count and a lower bound on the row count.

    The lower bound is 0 if the lengths had to be rounded.
    """
    capacity = min(seq_len, grid_size)
    rounded_sizes = (histogram.lengths * capacity + seq_len - 1) // seq_len  # rounded up
    max_items = max_sequences if max_sequences < capacity // int(rounded_sizes[0]) else None
    is_exact = capacity == seq_len
    if max_items and max_items > _MAX_KNAPSACK_LAYERS:
        rounded_sizes = np.maximum(rounded_sizes, capacity // (max_items + 1) + 1)
        max_items, is_exact = None, False
    # Very short sequences have a large relative rounding error, and best fit packs them well.
    is_excluded = (rounded_sizes <= 4) & (rounded_sizes < rounded_sizes[-1])
    is_excluded &= capacity < seq_len <= max_sequences
    sizes, size_indices = np.unique(rounded_sizes, return_inverse=True)
    demand = np.bincount(size_indices, np.where(is_excluded, 0, histogram.counts))
    solution, bound = _solve_linear_program(sizes, demand, capacity, max_items, max_iterations)

    reservations, reserved_row_count = [], 0
    for pattern, fractional_row_count in solution:
        if pattern_row_count := int(fractional_row_count + 1e-6):
            for size_index, copies in pattern:
                reservations += [(size_index, reserved_row_count, pattern_row_count)] * copies
            reserved_row_count += pattern_row_count
    runs, unassigned = _fill_reservations(reservations, histogram, size_indices)
    runs, open_ranges = _compact_rows(runs, reserved_row_count, seq_len)
    used_row_count = sum(range_size for _, _, range_size, _ in open_ranges)
    best_fit_runs, row_count = pack_best_fit(
        unassigned, seq_len, max_sequences, open_ranges, used_row_count
    )
    lower_bound = math.ceil(bound * (1 - 1e-9) - 1e-6) if is_exact else 0
    return runs + best_fit_runs, row_count, lower_bound
