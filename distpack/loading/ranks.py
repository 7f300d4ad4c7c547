"""Finds this process's rank, and divides a global batch among the ranks.

Every rank receives the same number of rows, but a step lasts as long as its slowest rank, and a
row of one long sequence costs more than a row of many short ones. Rows are therefore assigned in
order of falling cost, each to the rank with the lowest total that is not yet full. This takes
O(rows · log rows) time and is deterministic, so the ranks agree without communicating.
"""

import heapq
import os
import sys

import numpy as np

from distpack.errors import DistpackError


def detect_rank() -> tuple[int, int]:
    """Return (rank, world_size) from the process group, else torchrun's variables, else (0, 1)."""
    # A process that has not imported torch has no process group.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if world_size is None or world_size == "1":
        return 0, 1
    if not (rank and rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise DistpackError(
            f"RANK must be an integer in [0, WORLD_SIZE), got RANK={rank!r} and "
            f"WORLD_SIZE={world_size!r}. Correct these variables, or pass rank= and world_size=."
        )
    return int(rank), int(world_size)


def assign_rows_to_ranks(costs: np.ndarray, world_size: int, rows_per_rank: int) -> np.ndarray:
    """Return each row's rank. The highest total cost is never above that of consecutive slices."""
    ranks = np.empty(len(costs), np.int64)
    open_ranks = [(0.0, 0, rank) for rank in range(world_size)]  # total cost, row count, rank
    order = np.argsort(-costs, kind="stable")
    for row_index, cost in zip(order.tolist(), costs[order].tolist()):
        total_cost, row_count, rank = heapq.heappop(open_ranks)
        ranks[row_index] = rank
        if row_count + 1 < rows_per_rank:
            heapq.heappush(open_ranks, (total_cost + cost, row_count + 1, rank))
    # As with consecutive slices, the padding rows go to the last ranks.
    ranks = np.argsort(np.argsort(-np.bincount(ranks), kind="stable"))[ranks]
    consecutive_ranks = np.arange(len(costs)) // rows_per_rank
    return min(consecutive_ranks, ranks, key=lambda candidate: np.bincount(candidate, costs).max())
