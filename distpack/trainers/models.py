"""Trains any of the four models on the words of a worker group."""

from distpack.runtime.actor_pool import ActorPool
from distpack.runtime.local_runner import LocalRunner
from distpack.runtime.progress import ProgressCallback
from distpack.runtime.worker_group import WorkerGroup, WorkerRank, start_worker_group
from distpack.tokenizer.files import Json
from distpack.trainers.bpe import add_unknown_token, train_bpe
from distpack.trainers.errors import VocabSizeError
from distpack.trainers.long_words import DEFAULT_MAX_TOKEN_LENGTH
from distpack.trainers.options import (
    ModelContext,
    Options,
    UnigramOptions,
    WordLevelOptions,
    WordPieceOptions,
)
from distpack.trainers.special_tokens import find_unknown_token
from distpack.trainers.top_k import gather_top_k
from distpack.trainers.word_counts import WordCounts
from distpack.trainers.word_partition import WordPartition


def _train_word_level(
    options: WordLevelOptions, workers: WorkerGroup[WordPartition], on_progress: ProgressCallback
) -> dict[str, int]:
    special_tokens = dict.fromkeys(token.content for token in options.special_tokens)
    if len(special_tokens) > options.vocab_size:
        raise VocabSizeError(options.vocab_size, len(special_tokens))
    workers.update_all(WordPartition.remove_long_words, DEFAULT_MAX_TOKEN_LENGTH)
    top_words = gather_top_k(workers, options.vocab_size)
    frequent_word_count = (top_words.counts >= options.min_frequency).sum()
    frequent_words = map(bytes.decode, top_words.words.to_bytes()[:frequent_word_count])
    tokens = list({**special_tokens, **dict.fromkeys(frequent_words)})[: options.vocab_size]
    on_progress(len(tokens))
    return {token: token_id for token_id, token in enumerate(tokens)}


def train_model(
    options: Options,
    workers: WorkerGroup[WordPartition],
    context: ModelContext,
    on_progress: ProgressCallback,
) -> Json:
    """Return the `model` object of `tokenizer.json`. `on_progress` receives token counts."""
    unknown_token = find_unknown_token([token.content for token in options.special_tokens])
    if isinstance(options, UnigramOptions):
        from distpack.trainers.unigram import train_unigram

        return train_unigram(options, workers, context, on_progress)
    if isinstance(options, WordLevelOptions):
        vocab = _train_word_level(options, workers, on_progress)
        return {"type": "WordLevel", "vocab": vocab, "unk_token": unknown_token or "<unk>"}
    model = train_bpe(options, workers, context, on_progress)
    if not isinstance(options, WordPieceOptions):
        return add_unknown_token(model, options, context)
    return {
        "type": "WordPiece",
        "vocab": model["vocab"],
        "unk_token": unknown_token or "[UNK]",
        "continuing_subword_prefix": options.continuing_subword_prefix or "",
        "max_input_chars_per_word": 100,
    }


def _create_word_partition(worker_rank: WorkerRank, words: WordCounts) -> WordPartition:
    return WordPartition(*worker_rank, words, len(words.counts))


def train_model_in_process(
    options: Options, words: WordCounts, context: ModelContext, on_progress: ProgressCallback
) -> Json:
    """Like `train_model`, with one worker in this process that holds all `words`."""
    with LocalRunner() as runner, ActorPool(runner) as pool:
        workers = start_worker_group(pool, 1).convert_all(_create_word_partition, words)
        return train_model(options, workers, context, on_progress)


def format_vocab_size_warning(options: Options, model: Json) -> str | None:
    if len(model["vocab"]) >= options.vocab_size:
        return None
    has_limits = getattr(options, "min_frequency", 0) or getattr(options, "max_token_length", None)
    return (
        f"The corpus is too small for {options.vocab_size:,} tokens"
        f"{' with these frequency and length limits' if has_limits else ''}: the vocabulary has "
        f"{len(model['vocab']):,}. Add text, or reduce vocab_size."
    )
