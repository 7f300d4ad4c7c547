"""Samples input splits so that each one's records are in proportion to its bytes.

A byte range of a Parquet file or a JSON array has all the records of a row group or of the array,
or none. A sample therefore reads that whole unit, and takes the matching fraction of it.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np

from distpack.corpus import json_files, tables
from distpack.corpus.blocks import READ_ERRORS, InvalidFileError
from distpack.corpus.files import Corpus
from distpack.corpus.input_splits import FileRange, InputFile, InputSplit
from distpack.kernels.hashing import permute_indices
from distpack.kernels.ragged import lengths_to_offsets

_MIN_SAMPLED_INPUT_SPLIT_COUNT = 8


class WeightedSplit(NamedTuple):
    """An input split that stands for `weight` times its own records."""

    input_split: InputSplit
    weight: float


def _list_unit_bounds(file: InputFile) -> list[tuple[int, int]]:
    """Return the byte ranges that are read whole, or none if any range can be read."""
    with suppress(*READ_ERRORS, InvalidFileError):  # the reader reports these
        if file.format == "parquet":
            return [(group.start, group.end) for group in tables.read_row_groups(file)]
        if json_files.is_splittable(file):
            return []
    return [(0, file.size)]


def _iter_units(
    file_range: FileRange, unit_bounds: list[tuple[int, int]]
) -> Iterator[tuple[FileRange, float]]:
    """Yield the units that overlap `file_range`, each with the fraction of it that does."""
    _, _, range_start, range_end = file_range
    inner_bounds = [] if unit_bounds else [(range_start, range_end)]
    for start, end in unit_bounds:
        if range_start <= start and end <= range_end:
            inner_bounds.append((start, end))
        elif (overlap := min(end, range_end) - max(start, range_start)) > 0:
            yield file_range._replace(start=start, end=end), overlap / (end - start)
    if inner_bounds:
        yield file_range._replace(start=inner_bounds[0][0], end=inner_bounds[-1][1]), 1.0


def align_to_units(corpus: Corpus, weighted_splits: list[WeightedSplit]) -> list[WeightedSplit]:
    """Return disjoint input splits, in input order, that stand for the same bytes of one source."""
    get_unit_bounds = cache(_list_unit_bounds)
    weights: dict[tuple[FileRange, ...], float] = {}
    for input_split, weight in weighted_splits:
        ranges = input_split.file_ranges
        if whole_files := tuple(item for item in ranges if item.size == item.file.size):
            weights[whole_files] = weight
        for file_range in ranges:
            if file_range.size < file_range.file.size:
                for unit, fraction in _iter_units(file_range, get_unit_bounds(file_range.file)):
                    weights[unit,] = weights.get((unit,), 0) + weight * fraction
    source_index = weighted_splits[0].input_split.source_index if weighted_splits else 0
    return [
        WeightedSplit(corpus.build_input_split(source_index, list(ranges)), weights[ranges])
        for ranges in sorted(weights)
    ]


def sample_evenly(input_splits: list[InputSplit], count: int) -> list[WeightedSplit]:
    """Return the input splits at `count` evenly spaced offsets, weighted to stand for all."""
    offsets = lengths_to_offsets(np.array([input_split.size for input_split in input_splits]))
    if len(input_splits) <= count or not offsets[-1]:
        return [WeightedSplit(input_split, 1.0) for input_split in input_splits[:count]]
    step = offsets[-1] / count
    hits = np.searchsorted(offsets, (np.arange(count) + 0.5) * step, "right") - 1
    return [
        WeightedSplit(input_splits[index], float(hit_count * step / input_splits[index].size))
        for index, hit_count in zip(*np.unique_counts(hits))
    ]


def sample_randomly(
    input_splits: list[InputSplit], sample_bytes: float, seed: int
) -> tuple[list[WeightedSplit], list[InputSplit]]:
    """Return a seeded sample whose weighted size is `sample_bytes`, and the other input splits."""
    order = permute_indices(np.arange(len(input_splits)), len(input_splits), seed)
    shuffled = [input_splits[index] for index in order.tolist()]
    sizes = np.cumsum([input_split.size for input_split in shuffled])
    count = max(int(np.searchsorted(sizes, sample_bytes)) + 1, _MIN_SAMPLED_INPUT_SPLIT_COUNT)
    weight = min(sample_bytes / max(int(sizes[:count][-1]), 1), 1.0)
    return [WeightedSplit(item, weight) for item in shuffled[:count]], shuffled[count:]


def allocate_sample_bytes(
    source_sizes: list[int], weights: list[float], sample_bytes: float
) -> list[float]:
    """Divide `sample_bytes` by weight. What a small source cannot supply goes to the others."""
    allocations = [0.0] * len(weights)
    indices = [index for index, weight in enumerate(weights) if weight]
    indices.sort(key=lambda index: source_sizes[index] / weights[index])
    for position, index in enumerate(indices):
        remaining_weight = sum(weights[other_index] for other_index in indices[position:])
        requested_bytes = sample_bytes * weights[index] / remaining_weight
        allocations[index] = min(requested_bytes, source_sizes[index])
        sample_bytes -= allocations[index]
    return allocations
