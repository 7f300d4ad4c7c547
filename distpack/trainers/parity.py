"""Parity-aware BPE: each merge is the most frequent pair of the worst-compressed language.

The merges equal those of `tokenizers.trainers.ParityBpeTrainer`. Each choice depends on the
lengths after the previous merge, so a round has one merge.

A worker holds groups of words: each language's training words, and then each language's parallel
text. They share one pair index, in which a token's id is `group index << id_bits | token id`.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import override

import numpy as np

from distpack.kernels.ragged import Ragged, ensure_capacity
from distpack.runtime.progress import ProgressCallback
from distpack.runtime.worker_group import WorkerGroup
from distpack.tokenizer.files import Json
from distpack.tokenizer.pre_tokenization.characters import words_to_code_points
from distpack.tokenizer.pre_tokenization.pre_tokenizer import build_pre_tokenizer
from distpack.trainers.alphabet import CharacterPartition, count_characters
from distpack.trainers.bpe import BpeWorker, add_unknown_token, convert_to_ids, run_merges
from distpack.trainers.bpe_vocabulary import InitialState, Vocabulary, build_vocabulary
from distpack.trainers.long_words import MAX_BPE_WORD_BYTES
from distpack.trainers.options import BpeOptions, ParityOptions
from distpack.trainers.pair_ranking import PairRanking
from distpack.trainers.variant_blueprints import ParityBlueprint
from distpack.trainers.word_counts import WordCounter
from distpack.trainers.word_partition import LanguagePartitions

_MERGES_PER_CALL = 1024

type _WordGroup = tuple[Ragged, np.ndarray]  # code points and counts


class _LanguageCharacters(CharacterPartition):
    """A worker's words as code points, with one group for each language."""

    def __init__(self, partitions: LanguagePartitions, byte_level: bool) -> None:
        self.rank = partitions.rank
        languages = [
            CharacterPartition(partition, byte_level, MAX_BPE_WORD_BYTES)
            for partition in partitions.list_languages()
        ]
        self.group_sizes = [language.words.size for language in languages]
        self.words = Ragged.concatenate([language.words for language in languages])
        self.counts = np.concatenate([language.counts for language in languages])


class _ParityWorker(BpeWorker):
    """Its results are int64: each group's merged weight, each language's end offset, the deltas."""

    def __init__(
        self, partition: _LanguageCharacters, parallel_groups: list[_WordGroup], state: InitialState
    ) -> None:
        self._language_count = len(partition.group_sizes)
        self._vocab_size = len(state.token_lengths)
        group_sizes = [*partition.group_sizes, *(words.size for words, _ in parallel_groups)]
        words = Ragged.concatenate([partition.words, *(words for words, _ in parallel_groups)])
        counts = np.concatenate([partition.counts, *(counts for _, counts in parallel_groups)])
        counts[len(partition.counts) :] *= partition.rank == 0  # every worker has these words
        del partition.words
        word_ranges = list(pairwise(np.cumsum([0, *group_sizes]).tolist()))

        def sum_lengths(lists: Ragged) -> list[int]:
            weighted_lengths = lists.lengths * counts
            return [int(weighted_lengths[start:end].sum()) for start, end in word_ranges]

        character_lengths = sum_lengths(words)
        ids = convert_to_ids(words, state)
        token_lengths = sum_lengths(ids)
        self._lengths = character_lengths if state.model["merges"] else token_lengths, token_lengths

        id_bits = (self._vocab_size - 1).bit_length()
        self._id_offsets = (np.arange(len(group_sizes)) << id_bits)[:, None]
        self._pair_bounds = np.arange(1, self._language_count + 1) << id_bits + 32
        self._pair_mask = ((1 << id_bits) - 1) * (1 << 32 | 1)
        for group_index, (start, end) in enumerate(word_ranges):
            group_ids = ids.values[ids.offsets[start] : ids.offsets[end]]
            np.add(group_ids, group_index << id_bits, out=group_ids, where=group_ids >= 0)
        all_lengths = np.tile(np.resize(state.token_lengths, 1 << id_bits), len(group_sizes))
        super().__init__(ids, counts, state._replace(token_lengths=all_lengths))

    def get_lengths(self) -> tuple[list[int], list[int]]:
        """Return each group's length in symbols without any merge, and under the initial model."""
        return self._lengths

    def _build_result(self, merged_weights: np.ndarray) -> bytes:
        deltas = self._index.pop_deltas()  # in order of group
        pairs = deltas[::2]
        end_offsets = pairs.searchsorted(self._pair_bounds)
        pairs &= self._pair_mask
        return b"".join([merged_weights.tobytes(), end_offsets.data, deltas.data])

    @override
    def pop_deltas(self) -> bytes:
        return self._build_result(np.zeros(len(self._id_offsets), np.int64))

    @override
    def merge_pairs(self, merges: bytes) -> bytes:
        rows = np.frombuffer(merges, np.int64) + self._id_offsets
        return self._build_result(self._index.apply_merges(rows))

    @override
    def count_tokens(self) -> np.ndarray:
        counts = super().count_tokens().reshape(len(self._id_offsets), -1)
        return counts[: self._language_count, : self._vocab_size].sum(axis=0)


class _LanguageSelector:
    """Chooses the language of each merge. `lengths` has the current length of each group."""

    def __init__(
        self, options: ParityOptions, initial_lengths: list[int], lengths: list[int]
    ) -> None:
        self._options, self._initial_lengths, self.lengths = options, initial_lengths, lengths
        self.language_count = len(options.ratios or options.parallel_texts)
        self.active_languages = list(range(self.language_count))  # those with pairs to merge
        self._window, self._window_counts = deque[int](), Counter[int]()

    def _compute_priorities(self) -> Sequence[float]:
        if not self._options.ratios:
            return self.lengths[self.language_count :]
        rows = zip(self._initial_lengths, self.lengths, self._options.ratios)
        return [-(initial / max(length, 1) / ratio) for initial, length, ratio in rows]

    def select_language(self) -> int:
        """Return the language of highest priority, or the first of several."""
        get_priority = self._compute_priorities().__getitem__
        if (window_size := self._options.window_size) is None:
            return max(self.active_languages, key=get_priority)
        max_share = self._options.alpha / self.language_count
        candidates = sorted(self.active_languages, key=get_priority, reverse=True)
        # If every candidate exceeds its share, this is the language that `tokenizers` takes.
        fallback = candidates[-1] if len(candidates) == self.language_count else 0
        language = next(
            (item for item in candidates if self._window_counts[item] / window_size <= max_share),
            fallback,
        )
        self._window.append(language)
        self._window_counts[language] += 1
        if len(self._window) > window_size:
            self._window_counts[self._window.popleft()] -= 1
        return language


@dataclass
class _ParityReducer:
    """Ranks each language's pairs and selects merges. `pending_results` are not yet summed."""

    vocabulary: Vocabulary
    options: BpeOptions
    selector: _LanguageSelector
    remaining_global_merges: int
    pending_results: list[bytes]

    def __post_init__(self) -> None:
        # A ranking is updated when it is read. The last one sums all languages.
        self._pending_deltas: list[list[bytes]] = [[] for _ in range(self._global_index + 1)]

    @cached_property
    def _global_index(self) -> int:
        return self.selector.language_count

    # These are created where the reducer runs, because Ray passes arrays as read-only.
    @cached_property
    def _texts(self) -> Ragged:
        values, offsets = Ragged.from_strings(self.vocabulary.tokens)
        return Ragged(values, ensure_capacity(offsets, self.options.vocab_size + 1))

    @cached_property
    def _rankings(self) -> list[PairRanking]:
        return [PairRanking(1 << 12) for _ in self._pending_deltas]

    def _read_results(self) -> None:
        lengths = self.selector.lengths
        header_size = len(lengths) + self.selector.language_count
        while self.pending_results:
            result = self.pending_results.pop()
            header = np.frombuffer(result, np.int64, header_size).tolist()
            lengths[:] = [length - weight for length, weight in zip(lengths, header)]
            start = 8 * header_size
            for language, end_offset in enumerate(header[len(lengths) :]):
                if (end := 8 * header_size + 16 * end_offset) > start:
                    self._pending_deltas[language].append(result[start:end])
                    start = end
            if self.remaining_global_merges:
                self._pending_deltas[-1].append(result[8 * header_size : start])

    def _update_ranking(self, index: int) -> PairRanking:
        ranking, deltas = self._rankings[index], self._pending_deltas[index]
        ranking.texts = self._texts
        if deltas:
            ranking.apply_deltas(np.frombuffer(b"".join(deltas), np.int64))
            deltas.clear()
        return ranking

    def _append_text(self, token_id: int) -> None:
        text = np.frombuffer(self.vocabulary.tokens[token_id].encode("utf-32-le"), np.int32)
        values, offsets = self._texts
        start = int(offsets[token_id])
        end = offsets[token_id + 1] = start + len(text)
        self._texts = Ragged(ensure_capacity(values, end), offsets)
        self._texts.values[start:end] = text

    def _merge_top_pair(self, index: int) -> tuple[int, int, int] | None:
        """Record the top pair of one ranking as a merge. Return None if it has no pair left."""
        ranking = self._update_ranking(index)
        while top_pairs := ranking.get_top_pairs(1):
            count, left, right = top_pairs[0]
            if count < self.options.min_frequency:
                break
            if (token_id := self.vocabulary.add_merge(left, right)) is not None:
                self._append_text(token_id)
                return left, right, token_id
            ranking.remove_pair(left, right, count)
        return None

    def _select_merge(self) -> tuple[int, int, int] | None:
        if len(self.vocabulary.tokens) >= self.options.vocab_size:
            return None
        if self.remaining_global_merges:
            self.remaining_global_merges -= 1
            return self._merge_top_pair(self._global_index)
        while active_languages := self.selector.active_languages:
            language = self.selector.select_language()
            if merge := self._merge_top_pair(language):
                return merge
            if language in active_languages:
                active_languages.remove(language)
        return None

    def run_rounds(
        self, merge_pairs: Callable[[bytes], list[bytes]]
    ) -> tuple[int, Vocabulary | None]:
        for _ in range(_MERGES_PER_CALL):
            self._read_results()
            if (merge := self._select_merge()) is None:
                return len(self.vocabulary.tokens), self.vocabulary
            self.pending_results = merge_pairs(np.array(merge, np.int64).tobytes())
        for language in range(self.selector.language_count):
            self._update_ranking(language)  # bounds the deltas of a language that is not chosen
        return len(self.vocabulary.tokens), None


def _remove_unknown_words(group: _WordGroup, model: Json) -> _WordGroup:
    """Set the count of each word that has a symbol outside the alphabet to 0."""
    prefix, suffix = model["continuing_subword_prefix"] or "", model["end_of_word_suffix"] or ""

    def is_known(word: str) -> bool:
        return all(
            prefix * (index > 0) + character + suffix * (index == len(word) - 1) in model["vocab"]
            for index, character in enumerate(word)
        )

    words, counts = group
    return words, counts * np.array(list(map(is_known, words.to_strings())), bool)


def _count_parallel_words(blueprint: ParityBlueprint) -> Iterator[_WordGroup]:
    pre_tokenize = build_pre_tokenizer(blueprint.pipeline)[0]
    for lines in blueprint.parity.parallel_texts:
        counter = WordCounter()
        counter.add(pre_tokenize(list(map(str.encode, lines))))
        words, counts = counter.get_counts()
        yield words_to_code_points(words, blueprint.context.byte_level), counts


def train_parity_bpe(
    blueprint: ParityBlueprint,
    partitions: WorkerGroup[LanguagePartitions],
    on_progress: ProgressCallback,
) -> Json:
    """Return the `model` object of `tokenizer.json`."""
    options, context, parity = blueprint.options, blueprint.context, blueprint.parity
    assert isinstance(options, BpeOptions)
    languages = partitions.convert_all(_LanguageCharacters, context.byte_level)
    character_keys, character_counts = count_characters(languages)  # type: ignore[arg-type]
    groups = list(_count_parallel_words(blueprint))
    for words, counts in groups:
        for word, count in zip(words.to_strings(), counts.tolist()):
            for character in word:
                character_counts[character] += count
    vocabulary, state = build_vocabulary(options, context, character_keys, character_counts)
    if not context.byte_level and not context.base_model:
        groups = [_remove_unknown_words(group, state.model) for group in groups]
    workers = languages.convert_all(_ParityWorker, groups, state)
    lengths = np.sum(workers.query_all(_ParityWorker.get_lengths), axis=0).tolist()
    reducer = _ParityReducer(
        vocabulary,
        options,
        _LanguageSelector(parity, *lengths),
        parity.global_merges,
        workers.update_all(_ParityWorker.pop_deltas),
    )
    model = run_merges(workers, reducer, on_progress).build_model(state.model)
    return add_unknown_token(model, options, context)
