"""Unigram training: the E-step runs on the workers, and the M-step and pruning on the driver.

A piece's pruning loss is the number of additional tokens that the corpus would need without it:
its expected count times the extra tokens of its next best segmentation. With byte fallback, rare
characters can be pruned too. A pruned character stays in the lattice, with its UTF-8 length as its
cost, and a later iteration can restore it.
"""

import numpy as np

from distpack.kernels.ragged import Ragged
from distpack.kernels.spans import take_lists
from distpack.runtime.progress import ProgressCallback
from distpack.runtime.worker_group import WorkerGroup
from distpack.tokenizer.files import Json
from distpack.trainers.alphabet import CharacterPartition, count_characters
from distpack.trainers.errors import VocabSizeError
from distpack.trainers.lattice import Lattice
from distpack.trainers.long_words import (
    MAX_UNIGRAM_WORD_BYTES,
    compute_max_seed_count,
    sample_long_words,
)
from distpack.trainers.options import ModelContext, UnigramOptions
from distpack.trainers.seeds import MAX_SEED_WORDS, find_seeds
from distpack.trainers.top_k import gather_top_k
from distpack.trainers.word_partition import WordPartition

# Multiples of this step have exact sums and short decimals, so every decoder of the model file
# computes the same ids.
_SCORE_STEP = 1 / 1024
_MIN_EXPECTED_COUNT = 0.5


class UnigramWorker:
    """Holds the segmentation lattice of one partition."""

    def __init__(self, partition: CharacterPartition, pieces: Ragged) -> None:
        self._lattice = Lattice(partition.words, partition.counts, pieces)

    def keep_pieces(self, keep_mask: np.ndarray) -> None:
        self._lattice.keep_pieces(keep_mask)

    def run_e_step(self, probabilities: np.ndarray, scale: float) -> np.ndarray:
        return self._lattice.compute_expected_counts(probabilities, scale)


class _UnigramModel:
    """The candidate pieces, characters first.

    `costs` is each piece's cost in tokens: 1, or the UTF-8 length of a pruned character.
    """

    def __init__(
        self, alphabet: list[str], required_characters: set[str], seeds: Ragged, counts: np.ndarray
    ) -> None:
        self.pieces = Ragged.concatenate([Ragged.from_strings(alphabet), seeds])
        self.counts = counts.astype(np.float64)
        self.costs = np.ones(len(counts), np.int64)
        self._utf8_lengths = np.array([len(character.encode()) for character in alphabet], np.int64)
        # The words of this lattice are the pieces themselves.
        self._piece_lattice = Lattice(self.pieces, self.costs, self.pieces)
        self._required_ids = np.flatnonzero(
            [character in required_characters for character in alphabet]
        )

    @property
    def piece_count(self) -> int:
        """The number of pieces, excluding the pruned characters."""
        return int((self.costs == 1).sum())

    def compute_probabilities(self) -> np.ndarray:
        total_count = max(float(self.counts.sum()), 1.0)
        counts = np.where(
            self.costs == 1, np.maximum(self.counts, _MIN_EXPECTED_COUNT), _MIN_EXPECTED_COUNT
        )
        return counts / total_count

    def compute_scores(self) -> np.ndarray:
        """Return each piece's log probability, rounded to a multiple of `_SCORE_STEP`."""
        return np.round(np.log(self.compute_probabilities()) / _SCORE_STEP) * _SCORE_STEP

    def compute_pruning_losses(self) -> np.ndarray:
        token_counts = self._piece_lattice.compute_resegmentation_costs(
            self.compute_scores(), self.costs
        )
        token_counts[: len(self._utf8_lengths)] = self._utf8_lengths
        return self.counts * (token_counts - 1)

    def prune_pieces(self, pruning_losses: np.ndarray, piece_count: int) -> np.ndarray:
        """Keep the `piece_count` pieces with the highest losses, breaking ties by lowest id.

        Return the mask of the pieces that remain in the lattice, which includes all characters.
        """
        pruning_losses[self._required_ids] = np.inf
        min_loss = np.partition(pruning_losses, -piece_count)[-piece_count]
        keep_mask = pruning_losses > min_loss
        tied_ids = np.flatnonzero(pruning_losses == min_loss)
        keep_mask[tied_ids[: piece_count - keep_mask.sum()]] = True
        alphabet_size = len(self._utf8_lengths)
        self.costs[:alphabet_size] = np.where(keep_mask[:alphabet_size], 1, self._utf8_lengths)
        keep_mask[:alphabet_size] = True
        self.pieces = take_lists(self.pieces, np.flatnonzero(keep_mask))
        self.counts = self.counts[keep_mask]
        self.costs = self.costs[keep_mask]
        self._piece_lattice.keep_pieces(keep_mask, word_mask=keep_mask)
        return keep_mask


def _find_unreserved_seeds(seeds: Ragged, reserved_tokens: list[str]) -> np.ndarray:
    """Return the indices of the seeds that equal none of `reserved_tokens`."""
    first_code_points = [ord(token[0]) for token in reserved_tokens]
    candidate_indices = np.flatnonzero(np.isin(seeds.values[seeds.offsets[:-1]], first_code_points))
    reserved_set = set(reserved_tokens)
    candidates = take_lists(seeds, candidate_indices).to_strings()
    is_reserved = [candidate in reserved_set for candidate in candidates]
    return np.delete(np.arange(seeds.size), candidate_indices[is_reserved])


def train_unigram(
    options: UnigramOptions,
    partitions: WorkerGroup[WordPartition],
    context: ModelContext,
    on_progress: ProgressCallback,
) -> Json:
    """Return the `model` object of `tokenizer.json`."""
    special_tokens = list(dict.fromkeys(token.content for token in options.special_tokens))
    unknown_token = options.unk_token or ("<unk>" if context.byte_fallback else None)
    reserved_tokens = special_tokens + context.byte_tokens
    if unknown_token and unknown_token not in special_tokens:
        reserved_tokens.insert(0, unknown_token)
    top_words = gather_top_k(partitions, MAX_SEED_WORDS)
    top_words = sample_long_words(top_words, MAX_UNIGRAM_WORD_BYTES)
    character_partitions = partitions.convert_all(
        CharacterPartition, byte_level=False, max_word_bytes=MAX_UNIGRAM_WORD_BYTES
    )
    _, character_counts = count_characters(character_partitions)
    required_characters = {
        character
        for character in character_counts
        if character.isascii() or not context.byte_fallback
    }
    required_characters.update(options.initial_alphabet)
    if context.byte_fallback:
        # Text that equals a reserved piece needs a segmentation that outscores that piece.
        required_characters.update("".join(reserved_tokens))
    final_size = options.vocab_size - len(reserved_tokens)
    if final_size < len(required_characters):
        raise VocabSizeError(options.vocab_size, len(reserved_tokens) + len(required_characters))

    alphabet = sorted(required_characters | character_counts.keys())
    max_seed_count = compute_max_seed_count(top_words.words, character_counts, options.vocab_size)
    seed_count = min(options.seed_size, max_seed_count)
    seeds, frequencies = find_seeds(top_words, options.max_piece_length, seed_count)
    del top_words
    seed_indices = _find_unreserved_seeds(seeds, reserved_tokens)
    counts = np.concatenate(
        [[character_counts[character] for character in alphabet], frequencies[seed_indices]]
    )
    model = _UnigramModel(alphabet, required_characters, take_lists(seeds, seed_indices), counts)
    workers = character_partitions.convert_all(UnigramWorker, model.pieces)
    scale = 2.0 ** min(24, 61 - character_counts.total().bit_length())
    reported_progress, initial_size = 0, model.piece_count
    while True:
        for _ in range(options.n_sub_iterations):
            probabilities = model.compute_probabilities()
            worker_counts = workers.query_all(UnigramWorker.run_e_step, probabilities, scale)
            model.counts = np.sum(worker_counts, axis=0) / scale
        if model.piece_count <= final_size:
            break
        used_piece_count = int((model.counts[model.costs == 1] >= _MIN_EXPECTED_COUNT).sum())
        shrunk_size = int(model.piece_count * options.shrinking_factor)
        next_size = max(final_size, min(shrunk_size, used_piece_count + len(required_characters)))
        keep_mask = model.prune_pieces(model.compute_pruning_losses(), next_size)
        workers.update_all(UnigramWorker.keep_pieces, keep_mask)
        progress = int(
            options.vocab_size
            * np.log(initial_size / next_size)
            / np.log(initial_size / final_size)
        )
        on_progress(progress - reported_progress)
        reported_progress = progress

    piece_ids = np.flatnonzero(model.costs == 1)
    scored_pieces = zip(
        take_lists(model.pieces, piece_ids).to_strings(), model.compute_scores()[piece_ids].tolist()
    )
    vocab = sorted(scored_pieces, key=lambda entry: (-entry[1], entry[0]))
    on_progress(len(reserved_tokens) + len(vocab) - reported_progress)
    score_floor = min((score for _, score in vocab), default=0.0) - 1
    reserved_vocab = [(token, score_floor * (len(token) + 1)) for token in reserved_tokens]
    return {
        "type": "Unigram",
        "unk_id": reserved_tokens.index(unknown_token) if unknown_token else None,
        "vocab": reserved_vocab + vocab,
        "byte_fallback": context.byte_fallback,
    }
