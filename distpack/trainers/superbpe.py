"""The second stage of SuperBPE: BPE on phrases, from the merges of the first stage.

A worker encodes its phrases a slice at a time, and indexes only their tokens. That needs a
fraction of the memory of indexing their bytes and replaying the merges.
"""

from collections import Counter
from functools import partial
from itertools import pairwise

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from distpack.kernels.ragged import BufferPool, Ragged, lengths_to_offsets
from distpack.runtime.progress import ProgressCallback
from distpack.runtime.worker_group import WorkerGroup
from distpack.tokenizer.files import Json
from distpack.tokenizer.models.superwords import SuperwordEncoder
from distpack.tokenizer.pre_tokenization.text_batch import Spans
from distpack.trainers.bpe import BpeWorker, MergeReducer, mask_reserved_ids, run_merges
from distpack.trainers.bpe_vocabulary import InitialState, build_vocabulary
from distpack.trainers.long_words import MAX_BPE_WORD_BYTES, sample_long_words
from distpack.trainers.options import BpeOptions, ModelContext
from distpack.trainers.word_counts import WordCounts
from distpack.trainers.word_partition import WordPartition

MAX_WORDS_PER_TOKEN = 4
_SLICE_BYTES = 1 << 20
_SPACE = "Ġ"  # as a byte-level vocabulary writes it


def _is_allowed_token(max_token_length: int, token: str) -> bool:
    """A token that joins a colon to the next word would make `Answer:` an unusual prompt."""
    word_count = sum(map(bool, token.split(_SPACE)))
    return (
        word_count <= MAX_WORDS_PER_TOKEN
        and ":" + _SPACE not in token
        and len(token) < max_token_length
    )


def _encode_phrases(phrases: WordCounts, state: InitialState) -> tuple[Ragged, np.ndarray]:
    """Return the ids and the counts of `phrases`, in order of ascending count."""
    order = np.argsort(phrases.counts, kind="stable")
    slice_indices = np.cumsum(phrases.words.lengths[order]) // _SLICE_BYTES
    bounds = [*np.flatnonzero(np.diff(slice_indices, prepend=-1)).tolist(), len(order)]
    encoder, buffers = SuperwordEncoder(state.model), BufferPool()
    # Only the pages that are written use memory.
    values = np.empty(phrases.words.offsets[-1], np.int32)
    lengths, id_count = np.empty(len(order), np.int64), 0
    for start, end in pairwise(bounds):
        words = Spans.from_ragged(phrases.take(order[start:end]).words)
        ids = mask_reserved_ids(encoder.encode_words(words, buffers), state)
        values[id_count : id_count + len(ids.flat)], lengths[start:end] = ids.flat, ids.lengths
        id_count += len(ids.flat)
    return Ragged(values, lengths_to_offsets(lengths)), phrases.counts[order]


def _create_worker(partition: WordPartition, state: InitialState) -> BpeWorker:
    ids, counts = _encode_phrases(sample_long_words(partition.words, MAX_BPE_WORD_BYTES), state)
    del partition.words
    return BpeWorker(ids, counts, state)


def train_superwords(
    options: BpeOptions,
    subword_model: Json,
    partitions: WorkerGroup[WordPartition],
    on_progress: ProgressCallback,
) -> Json:
    """Return `subword_model` with the merges that extend it to `options.vocab_size`."""
    # A phrase can contain a special token's text, so such merges are excluded and not an error.
    context = ModelContext(byte_level=True, has_user_special_tokens=False, base_model=subword_model)
    vocabulary, state = build_vocabulary(options, context, [], Counter(ByteLevel.alphabet()))
    vocabulary.token_filter = partial(_is_allowed_token, state.max_token_length)
    workers = partitions.convert_all(_create_worker, state)
    reducer = MergeReducer(vocabulary, options, workers.update_all(BpeWorker.pop_deltas))
    subword_count = len(subword_model["vocab"])
    return run_merges(workers, reducer, on_progress, subword_count).build_model(state.model)
