"""Reads a seeded sample of one source's text, at a cost that depends on the sample's size."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from distpack.corpus import sampling
from distpack.corpus.files import Corpus
from distpack.corpus.input_splits import InputSplit
from distpack.corpus.reader import InputSplitReader, build_text_parser

_MAX_INPUT_SPLIT_COUNT = 32
_MIN_INPUT_SPLIT_BYTES = 1 << 20
_READ_BYTES_PER_SAMPLED_BYTE = 8


class SourceSample(NamedTuple):
    texts: list[str]
    rejected_count: int


def _sample_input_split(corpus: Corpus, input_split: InputSplit, byte_count: float) -> SourceSample:
    """Return `byte_count` bytes of random documents from the start of `input_split`."""
    input_config, documents = corpus.job.input, list[bytes]()
    parser = build_text_parser(input_split.text_field)
    reader = InputSplitReader(input_split, parser, input_config.skip_bad)
    for batch in reader:
        documents += batch.items
        if reader.decoded_bytes >= _READ_BYTES_PER_SAMPLED_BYTE * byte_count:
            break
    random.Random(input_config.seed).shuffle(documents)
    texts = []
    for document in documents:
        if byte_count <= 0:
            break
        prefix = document[: math.ceil(min(byte_count, len(document)))]
        byte_count -= len(prefix)
        if text := prefix.decode(errors="ignore"):  # the prefix may end inside a character
            texts.append(text)
    return SourceSample(texts, reader.read_stats.rejected_count)


def iter_source_samples(corpus: Corpus, sample_bytes: int) -> Iterator[SourceSample]:
    """Yield about `sample_bytes` of each source, or all of it if its files are no larger."""
    split_bytes = max(_MIN_INPUT_SPLIT_BYTES, sample_bytes // 8, corpus.size // 100_000)
    for input_splits in corpus.build_source_splits(split_bytes):
        source_bytes = sum(input_split.size for input_split in input_splits)
        if source_bytes <= sample_bytes:
            quotas = [(input_split, math.inf) for input_split in input_splits]
        else:
            selected_splits = sampling.sample_evenly(input_splits, _MAX_INPUT_SPLIT_COUNT)
            quotas = [
                (input_split, sample_bytes * weight * input_split.size / source_bytes)
                for input_split, weight in sampling.align_to_units(corpus, selected_splits)
            ]
        samples = [_sample_input_split(corpus, *quota) for quota in quotas]
        yield SourceSample(
            [text for sample in samples for text in sample.texts],
            sum(sample.rejected_count for sample in samples),
        )
