"""Selects `train_sample` from the kept documents.

Removals belong to the job's input splits, so these are sampled whole, by the bytes that they keep.
"""

from typing import Any

from distpack.config import JobConfig
from distpack.corpus import sampling
from distpack.corpus.kept_splits import KeptSplit
from distpack.corpus.sampling import WeightedSplit


def _sample_source(
    kept_splits: list[KeptSplit], sample_bytes: float, seed: int
) -> tuple[list[WeightedSplit], list[WeightedSplit]]:
    candidates: list[Any] = [item for item in kept_splits if item.size]
    if not candidates:
        return [WeightedSplit(kept_splits[0].input_split, 1.0)], []
    selected, others = sampling.sample_randomly(candidates, sample_bytes, seed)
    weights: dict[Any, float] = dict(selected)
    counted = [
        WeightedSplit(item.input_split, weights[item]) for item in candidates if item in weights
    ]
    uncounted = [WeightedSplit(item.input_split, 0.0) for item in candidates if item not in weights]
    return counted, uncounted if others else [item for item in counted if item.weight < 1]


def sample_kept_splits(
    job: JobConfig, source_splits: list[list[KeptSplit]], sample_bytes: int
) -> list[tuple[list[WeightedSplit], list[WeightedSplit]]]:
    """Return each source's input splits to count, and some with documents that are not counted."""
    sizes = [sum(item.size for item in kept_splits) for kept_splits in source_splits]
    weights = [size and (source.weight or size) for source, size in zip(job.sources, sizes)]
    allocations = sampling.allocate_sample_bytes(sizes, weights, sample_bytes)
    return [_sample_source(*item, job.input.seed) for item in zip(source_splits, allocations)]
