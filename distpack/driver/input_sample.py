"""Reads the sample of the input from which a dry run makes its estimates."""

import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from distpack.corpus import sampling
from distpack.corpus.files import Corpus
from distpack.corpus.reader import InputSplitReader, RecordBatch, RecordParser
from distpack.errors import DistpackError

_MAX_INPUT_SPLITS_PER_SOURCE = 24
_MIN_INPUT_SPLIT_BYTES = 1 << 20
# Reading is cheaper than encoding, so more is read than kept. Both limits are per source.
_MAX_READ_BYTES = 512 << 20
_MAX_KEPT_BYTES = 96 << 20

type ParserFactory = Callable[[str], RecordParser]


class SampledBatch(NamedTuple):
    source_index: int
    batch: RecordBatch
    scale: float  # the number of such batches in the input
    read_seconds: float


def _sample_input_split(
    weighted_split: sampling.WeightedSplit,
    parser: RecordParser,
    skip_bad: bool,
    split_count: int,
    record_counts: Counter[str],
) -> list[SampledBatch]:
    """Return evenly spaced batches of the input split, or of its start if it is large."""
    input_split, weight = weighted_split
    reader, start_time = InputSplitReader(input_split, parser, skip_bad), time.perf_counter()
    kept: list[tuple[RecordBatch, int]] = []  # each with its decoded size
    stride, decoded_bytes, stored_bytes = 1, 0, 0.0
    for index, batch in enumerate(reader):
        # Readers read ahead, so the stored offset is exact only just before it advances.
        next_stored_bytes = reader.estimate_stored_bytes_read()
        if decoded_bytes > _MAX_READ_BYTES // split_count and next_stored_bytes > stored_bytes > 0:
            break
        if index % stride == 0:
            kept.append((batch, reader.decoded_bytes - decoded_bytes))
            if len(kept) > 2 and sum(size for _, size in kept) > _MAX_KEPT_BYTES // split_count:
                kept, stride = kept[::2], stride * 2
        decoded_bytes, stored_bytes = reader.decoded_bytes, next_stored_bytes
    else:
        stored_bytes = input_split.size
    input_scale = weight * input_split.size / max(stored_bytes, 1)
    record_counts["filtered"] += round(
        reader.read_stats.get_removed_count("filtered_records") * input_scale
    )
    if not kept:
        return []
    kept_fraction = sum(size for _, size in kept) / decoded_bytes
    scale = input_scale / kept_fraction
    read_seconds = (time.perf_counter() - start_time) * kept_fraction / len(kept)
    return [SampledBatch(input_split.source_index, batch, scale, read_seconds) for batch, _ in kept]


def read_input_sample(
    corpus: Corpus, parser_factories: list[ParserFactory], record_counts: Counter[str] | None = None
) -> list[SampledBatch]:
    """Add the estimated number of filtered records to `record_counts["filtered"]`."""
    record_counts = Counter() if record_counts is None else record_counts
    batches: list[SampledBatch] = []
    input_split_bytes = max(_MIN_INPUT_SPLIT_BYTES, corpus.size // 100_000)
    source_splits = corpus.build_source_splits(input_split_bytes)
    for input_splits, build_parser in zip(source_splits, parser_factories):
        selected_splits = sampling.sample_evenly(input_splits, _MAX_INPUT_SPLITS_PER_SOURCE)
        weighted_splits = sampling.align_to_units(corpus, selected_splits)
        parser, skip_bad = build_parser(input_splits[0].text_field), corpus.job.input.skip_bad
        for weighted_split in weighted_splits:
            batches += _sample_input_split(
                weighted_split, parser, skip_bad, len(weighted_splits), record_counts
            )
    if not batches and record_counts["filtered"]:
        raise DistpackError("--filter keeps no record of the input sample. Relax or correct it.")
    if not batches:
        raise DistpackError("The input sample has no valid, non-empty record. Check --text-field.")
    return batches
