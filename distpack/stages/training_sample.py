"""Selects the documents that a tokenizer is trained on, and those that it is evaluated on."""

from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np

from distpack.corpus import sampling
from distpack.corpus.files import Corpus
from distpack.corpus.input_splits import FileRange, InputSplit
from distpack.corpus.reader import (
    InputSplitReader,
    RecordBatch,
    build_record_keys,
    build_text_parser,
)
from distpack.corpus.sampling import WeightedSplit
from distpack.errors import DistpackError, StorageError
from distpack.kernels.arithmetic import ceil_div
from distpack.kernels.hashing import hash_to_unit_interval
from distpack.stages.curation.sampling import sample_kept_splits

# Limits on the evaluation sample: the first two per source, and the last per document.
_EVALUATION_BYTES = 128 << 10
_EVALUATION_INPUT_SPLIT_COUNT = 8
_EVALUATION_DOCUMENT_BYTES = 2048


class SourceSample(NamedTuple):
    """The input splits of one source, each weighted by the fraction of its documents to count."""

    counted_splits: list[WeightedSplit]
    unsampled_splits: list[WeightedSplit]  # some of those with documents that are not counted


def is_sampled(corpus: Corpus) -> bool:
    """Return whether `train_sample` excludes any input."""
    training = corpus.job.training
    return bool(training and training.train_sample and training.train_sample < corpus.size)


def _sample_source(
    corpus: Corpus, input_splits: list[InputSplit], sample_bytes: float
) -> SourceSample:
    selected, others = sampling.sample_randomly(input_splits, sample_bytes, corpus.job.input.seed)
    # Rounding restores a weight of 1 that was summed from several parts.
    counted = [
        WeightedSplit(input_split, round(weight, 12))
        for input_split, weight in sampling.align_to_units(corpus, selected)
    ]
    weights = {input_split.key: weight for input_split, weight in counted}
    unselected = [WeightedSplit(item, 0.0) for item in others[:_EVALUATION_INPUT_SPLIT_COUNT]]
    candidates = [
        WeightedSplit(input_split, weights.get(input_split.key, 0.0))
        for input_split, _ in sampling.align_to_units(corpus, unselected) or counted
    ]
    return SourceSample(counted, [item for item in candidates if item.weight < 1])


def plan_source_samples(corpus: Corpus, max_sample_bytes: int | None = None) -> list[SourceSample]:
    """Return all input splits of each source, or its weight's part of the sample.

    The sample has `train_sample` or `max_sample_bytes`, whichever is less. Both samples start with
    the same input splits.
    """
    job = corpus.job
    assert job.training
    limits = [
        limit
        for limit in (job.training.train_sample, max_sample_bytes)
        if limit and limit < corpus.size
    ]
    if not limits:
        return [
            SourceSample([WeightedSplit(input_split, 1.0) for input_split in input_splits], [])
            for input_splits in corpus.build_source_splits()
        ]
    sample_bytes = min(limits)
    if corpus.kept_splits:
        samples = sample_kept_splits(job, corpus.kept_splits, sample_bytes)
        return [SourceSample(*sample) for sample in samples]
    source_splits = corpus.build_source_splits(min(max(limits[0] // 64, 64 << 10), 16 << 20))
    sizes = [sum(input_split.size for input_split in splits) for splits in source_splits]
    weights = [source.weight or size for source, size in zip(job.sources, sizes)]
    allocations = sampling.allocate_sample_bytes(sizes, weights, sample_bytes)
    return [_sample_source(corpus, *arguments) for arguments in zip(source_splits, allocations)]


class DocumentSampler:
    """Selects a seeded `fraction` of the documents of one input split."""

    def __init__(self, input_split: InputSplit, fraction: float, seed: int) -> None:
        self._fraction, self._seed = fraction, seed
        # Equal record indices in different input splits must be sampled independently.
        first_range = input_split.file_ranges[0]
        self._key_offset = (first_range.start * 0x9E3779B1 + first_range.file_index << 20) % 2**61

    def select_documents(self, batch: RecordBatch) -> np.ndarray:
        """Return the mask of the selected documents."""
        keys = build_record_keys(batch.file_range_indices, batch.record_indices)
        return hash_to_unit_interval(keys + self._key_offset, self._seed) < self._fraction

    def compute_key_parts(self) -> tuple[float, int, int]:
        return self._fraction, self._seed, self._key_offset


def _iter_uncounted_documents(weighted_split: WeightedSplit, seed: int) -> Iterator[bytes]:
    input_split, counted_fraction = weighted_split
    sampler = DocumentSampler(input_split, counted_fraction, seed)
    parser = build_text_parser(input_split.text_field)
    for batch in InputSplitReader(input_split, parser, skip_bad=True):
        is_counted = sampler.select_documents(batch) if counted_fraction else False
        yield from compress(batch.items, ~np.broadcast_to(is_counted, len(batch.items)))


def read_evaluation_texts(weighted_splits: list[WeightedSplit], seed: int) -> list[str]:
    """Return the starts of the first documents that the weights exclude, from several splits."""
    stride = ceil_div(len(weighted_splits), _EVALUATION_INPUT_SPLIT_COUNT) or 1
    texts, selected_splits = [], weighted_splits[::stride]
    for weighted_split in selected_splits:
        remaining_bytes = _EVALUATION_BYTES // len(selected_splits)
        for document in _iter_uncounted_documents(weighted_split, seed):
            prefix = document[:_EVALUATION_DOCUMENT_BYTES]
            texts.append(prefix.decode(errors="ignore"))
            remaining_bytes -= len(prefix)
            if remaining_bytes <= 0:
                break
    return texts


def read_held_out_texts(corpus: Corpus, source_index: int) -> list[str]:
    """Return evaluation texts from the source's splits that the job does not otherwise read."""
    weighted_splits = [
        WeightedSplit(corpus.build_input_split(source_index, [FileRange(0, file, 0, file.size)]), 0)
        for file in corpus.held_out_files[source_index]
    ]
    try:
        return read_evaluation_texts(weighted_splits, seed=0)
    except StorageError:
        raise
    except DistpackError:  # a test split often lacks columns, which must not stop the job
        return []
