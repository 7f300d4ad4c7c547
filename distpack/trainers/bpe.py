"""BPE training: workers count pairs, and the driver reduces their counts and selects merges.

A round selects many merges, with the same result as merging one pair at a time. It takes pairs in
rank order and stops before one that overlaps an earlier one (its left token is an earlier right
token, or its right token an earlier left token), because only such a pair's count can decrease.
Any pair that a merge creates ranks below the overlapping pair that it derives from, so it cannot
precede a selected pair. That does not hold after a pair of two equal tokens, or one whose
concatenation is an existing token, so the round stops there too.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import kernel
from distpack.kernels.ragged import Ragged
from distpack.runtime.progress import ProgressCallback
from distpack.runtime.worker_group import WorkerGroup
from distpack.tokenizer.files import Json
from distpack.tokenizer.models.bpe import BpeModel, build_character_ids
from distpack.tokenizer.pre_tokenization.characters import get_character_key
from distpack.trainers.alphabet import CharacterPartition, count_characters
from distpack.trainers.bpe_vocabulary import InitialState, Vocabulary, build_vocabulary
from distpack.trainers.long_words import MAX_BPE_WORD_BYTES
from distpack.trainers.options import BpeOptions, ModelContext
from distpack.trainers.pair_index import MAX_MERGE_BATCH_SIZE, PairIndex
from distpack.trainers.pair_ranking import PairRanking
from distpack.trainers.special_tokens import find_unknown_token
from distpack.trainers.word_partition import WordPartition

_ROUNDS_PER_CALL = 64


@kernel
def _convert_characters_to_ids(words: Ragged, character_ids: np.ndarray) -> None:
    """Replace characters with token ids in place, and remove those outside the alphabet."""
    start = write_position = 0
    for word_id in range(len(words.offsets) - 1):
        end = words.offsets[word_id + 1]
        for position in range(start, end):
            key = get_character_key(words.values, position, start, end)
            token_id = character_ids[ix(key)] - 1 if key < len(character_ids) else -1
            words.values[ix(write_position)] = token_id
            write_position += token_id >= 0
        start, words.offsets[word_id + 1] = end, write_position


def mask_reserved_ids(ids: Ragged, state: InitialState) -> Ragged:
    """Replace the ids that never merge with -1, in place."""
    ids.flat[np.isin(ids.flat, state.reserved_ids)] = -1
    return ids


def convert_to_ids(words: Ragged, state: InitialState) -> Ragged:
    """Return the ids of `words` under the initial model. This may overwrite `words`."""
    if state.model["merges"]:
        return mask_reserved_ids(BpeModel(state.model)(words), state)
    prefix = state.model["continuing_subword_prefix"] or ""
    suffix = state.model["end_of_word_suffix"] or ""
    _convert_characters_to_ids(words, build_character_ids(state.model["vocab"], prefix, suffix))
    return words


class Reducer(Protocol):
    def run_rounds(
        self, merge_pairs: Callable[[bytes], list[bytes]]
    ) -> tuple[int, Vocabulary | None]: ...


@dataclass
class MergeReducer:
    """Sums the workers' count deltas and selects merges. `pending_deltas` are not yet summed."""

    vocabulary: Vocabulary
    options: BpeOptions
    pending_deltas: list[bytes]
    excluded_left_ids: set[int] = field(default_factory=set)
    excluded_right_ids: set[int] = field(default_factory=set)

    @cached_property
    def _ranking(self) -> PairRanking:
        return PairRanking(1 << 19)

    def _select_merges(self) -> list[tuple[int, int, int]]:
        """Record the merges of one round, and return them as (left id, right id, merged id)."""
        vocabulary, options, ranking = self.vocabulary, self.options, self._ranking
        batch: list[tuple[int, int, int]] = []
        left_ids, right_ids = set(), set()
        while not batch and (top_pairs := ranking.get_top_pairs(MAX_MERGE_BATCH_SIZE // 2)):
            for count, left, right in top_pairs:
                token_count = len(vocabulary.tokens)
                if count < options.min_frequency or token_count >= options.vocab_size:
                    return batch
                if left in right_ids or right in left_ids:
                    return batch
                if (token_id := vocabulary.add_merge(left, right)) is None:
                    if batch:
                        return batch
                    ranking.remove_pair(left, right, count)
                    self.excluded_left_ids.add(left)
                    self.excluded_right_ids.add(right)
                    continue
                batch.append((left, right, token_id))
                left_ids.add(left)
                right_ids.add(right)
                if token_id < token_count or left == right:
                    return batch
                # An excluded pair is not ranked, so it does not bound the pairs derived from it.
                if left in self.excluded_right_ids or right in self.excluded_left_ids:
                    return batch
        return batch

    def run_rounds(
        self, merge_pairs: Callable[[bytes], list[bytes]]
    ) -> tuple[int, Vocabulary | None]:
        """Run up to `_ROUNDS_PER_CALL` rounds.

        Return the token count, and the vocabulary if training has finished.
        """
        for _ in range(_ROUNDS_PER_CALL):
            while self.pending_deltas:
                self._ranking.apply_deltas(np.frombuffer(self.pending_deltas.pop(), np.int64))
            if not (batch := self._select_merges()):
                return len(self.vocabulary.tokens), self.vocabulary
            self.pending_deltas = merge_pairs(np.array(batch, np.int64).tobytes())
        return len(self.vocabulary.tokens), None


class BpeWorker:
    """Holds the pair index of one partition, and reports how each merge changes pair counts."""

    _reducer: Reducer

    def __init__(self, ids: Ragged, counts: np.ndarray, state: InitialState) -> None:
        self._index = PairIndex(ids, counts, state.token_lengths, state.max_token_length)

    def pop_deltas(self) -> bytes:
        # Ray transfers small bytes objects several times faster than arrays.
        return self._index.pop_deltas().tobytes()

    def merge_pairs(self, merges: bytes) -> bytes:
        self._index.apply_merges(np.frombuffer(merges, np.int64).reshape(-1, 3))
        return self.pop_deltas()

    def count_tokens(self) -> np.ndarray:
        return self._index.count_tokens()

    def set_reducer(self, reducer: Reducer) -> None:
        """Run `reducer` here instead of on the driver. Valid only if `world_size` is 1."""
        self._reducer = reducer

    def run_rounds(self) -> tuple[int, Vocabulary | None]:
        return self._reducer.run_rounds(lambda merges: [self.merge_pairs(merges)])


def _merge_pairs(worker: BpeWorker, merges: bytes) -> bytes:
    return worker.merge_pairs(merges)  # a subclass may override it


def run_merges(
    workers: WorkerGroup[Any],
    reducer: Reducer,
    on_progress: ProgressCallback,
    reported_token_count: int = 0,
) -> Vocabulary:
    """Run `reducer` to its end on a group of `BpeWorker`, and report the further tokens."""
    if workers.world_size == 1:
        # There is nothing to sum across workers, so avoid one remote call for each round.
        workers.update_all(BpeWorker.set_reducer, reducer)
    while True:
        if workers.world_size == 1:
            token_count, final_vocabulary = workers.update_all(BpeWorker.run_rounds)[0]
        else:
            token_count, final_vocabulary = reducer.run_rounds(
                lambda merges: workers.update_all(_merge_pairs, merges)
            )
        on_progress(token_count - reported_token_count)
        reported_token_count = token_count
        if final_vocabulary:
            return final_vocabulary


def _create_worker(partition: CharacterPartition, state: InitialState) -> BpeWorker:
    return BpeWorker(convert_to_ids(partition.words, state), partition.counts, state)


def add_unknown_token(model: Json, options: BpeOptions, context: ModelContext) -> Json:
    unknown_token = find_unknown_token([token.content for token in options.special_tokens])
    return {"unk_token": None if context.byte_level else unknown_token, **model}


def train_bpe(
    options: BpeOptions,
    partitions: WorkerGroup[WordPartition],
    context: ModelContext,
    on_progress: ProgressCallback,
) -> Json:
    """Return the `model` object of `tokenizer.json`."""
    character_partitions = partitions.convert_all(
        CharacterPartition, context.byte_level, MAX_BPE_WORD_BYTES
    )
    vocabulary, state = build_vocabulary(options, context, *count_characters(character_partitions))
    workers = character_partitions.convert_all(_create_worker, state)
    reducer = MergeReducer(vocabulary, options, workers.update_all(BpeWorker.pop_deltas))
    return run_merges(workers, reducer, on_progress).build_model(state.model)
