"""The training stages of a job: count words, distribute them, train, and evaluate on a sample."""

from collections import Counter
from typing import Any

from msgspec.structs import replace

from distpack.config import TrainingConfig
from distpack.corpus.files import Corpus
from distpack.corpus.read_totals import RejectedRecords, check_not_empty
from distpack.corpus.sampling import WeightedSplit
from distpack.errors import DistpackError
from distpack.formats.manifest import SourceTrainingReport, TrainingReport
from distpack.formats.vocabulary_report import VocabularyReport
from distpack.runtime.actor_pool import ActorPool
from distpack.runtime.progress import Progress
from distpack.runtime.worker_group import WorkerGroup
from distpack.stages import PACK_MODULE_NAME
from distpack.stages.count import SourceCounts, count_words
from distpack.stages.training_sample import read_evaluation_texts, read_held_out_texts
from distpack.stages.vocabulary_report import (
    EvaluationSample,
    build_vocabulary_report,
    sum_token_counts,
)
from distpack.stages.word_distribution import (
    SourceSpills,
    distribute_languages,
    distribute_phrases,
    distribute_word_counts,
)
from distpack.tokenizer.files import Json, TokenizerFiles, get_unknown_token
from distpack.tokenizer.pre_tokenization.pre_tokenizer import build_pre_tokenizer
from distpack.trainers.blueprint import TokenizerBlueprint
from distpack.trainers.models import format_vocab_size_warning, train_model
from distpack.trainers.options import BpeOptions, UnigramOptions
from distpack.trainers.parity import train_parity_bpe
from distpack.trainers.superbpe import train_superwords
from distpack.trainers.variant_blueprints import ParityBlueprint, SuperBpeBlueprint
from distpack.trainers.word_sample import format_sample_note

_MAX_SCALED_BYTES = 2**58  # keeps every weighted count within int64
# Most phrases occur once, so rounding their weighted counts would otherwise lose the weights.
_PHRASE_COUNT_SCALE = 16


def _check_sample_not_empty(corpus: Corpus, source_counts: list[SourceCounts], flag: str) -> None:
    """Raise if sampling left no text in the job, or in a source that has a weight."""
    has_text = any(counts.text_bytes for counts in source_counts)
    for source, counts in zip(corpus.job.sources, source_counts):
        needs_text = source.weight or not has_text
        if needs_text and counts.sample.unsampled_splits and not counts.text_bytes:
            raise DistpackError(
                f"{flag} selects no document of source {source.name!r}. Increase it."
            )


def _compute_source_scales(corpus: Corpus, source_counts: list[SourceCounts]) -> list[float]:
    """Return the factors that make the sources' sizes proportional to their weights.

    The minimum factor is 1, so no word's count rounds to 0.
    """
    sources = corpus.job.sources
    if sources[0].weight is None:
        return [1.0] * len(sources)
    text_sizes = [counts.text_bytes for counts in source_counts]
    for source, text_bytes in zip(sources, text_sizes):
        if not text_bytes:
            raise DistpackError(
                f"Source {source.name!r} has weight={source.weight} but no text. Remove it."
            )
    weights_per_byte = [(source.weight or 0) / size for source, size in zip(sources, text_sizes)]
    scales = [weight / min(weights_per_byte) for weight in weights_per_byte]
    if sum(scale * size for scale, size in zip(scales, text_sizes)) > _MAX_SCALED_BYTES:
        raise DistpackError(
            f"The source weights {[source.weight for source in sources]} would overflow the "
            "64-bit word counts. Reduce the ratio between them."
        )
    return scales


def _list_source_spills(
    corpus: Corpus, source_counts: list[SourceCounts], common_scale: int = 1
) -> list[SourceSpills]:
    return [
        SourceSpills(counts.directory, counts.spills, scale * common_scale)
        for counts, scale in zip(source_counts, _compute_source_scales(corpus, source_counts))
    ]


def _list_language_spills(corpus: Corpus, source_counts: list[SourceCounts]) -> list[SourceSpills]:
    """Return unweighted spills: parity-aware BPE does its own balancing."""
    for source, counts in zip(corpus.job.sources, source_counts):
        if not counts.text_bytes:
            raise DistpackError(
                f"Source {source.name!r} has no text to train --model parity-bpe on. Remove it, "
                "or increase --train-sample."
            )
    return [SourceSpills(counts.directory, counts.spills, 1) for counts in source_counts]


def _run_superword_stage(
    corpus: Corpus,
    blueprint: SuperBpeBlueprint,
    subword_model: Json,
    cache_directory: str,
    pool: ActorPool,
    progress: Progress,
) -> tuple[Json, WorkerGroup[Any], str]:
    """Return the final model, the workers that trained it, and a note for the summary."""
    options, subword_count = blueprint.options, len(subword_model["vocab"])
    assert isinstance(options, BpeOptions)
    pool.scale_down(0)  # these actors hold the first stage's pre-tokenizer and words
    source_counts = count_words(
        corpus, blueprint.pipeline, cache_directory, pool, progress, blueprint.sample_bytes
    )
    _check_sample_not_empty(corpus, source_counts, "--superword-sample")
    source_spills = _list_source_spills(corpus, source_counts, _PHRASE_COUNT_SCALE)
    options = replace(options, min_frequency=options.min_frequency * _PHRASE_COUNT_SCALE)
    with progress.track_stage("train", options.vocab_size - subword_count, "token") as on_progress:
        workers = distribute_phrases(pool, source_spills)
        model = train_superwords(options, subword_model, workers, on_progress)
    note = (
        f"SuperBPE trained the tokens after the first {subword_count:,} on "
        f"{sum(counts.text_bytes for counts in source_counts):,} bytes of text."
    )
    return model, workers, note


def _select_evaluation_texts(
    corpus: Corpus, source_index: int, counts: SourceCounts
) -> tuple[list[str], str]:
    """Return texts that the tokenizer was not trained on if there are any, and which they are."""
    seed = corpus.job.input.seed
    if texts := read_held_out_texts(corpus, source_index):
        return texts, "held-out"
    if texts := read_evaluation_texts(counts.sample.unsampled_splits, seed):
        return texts, "unsampled"
    texts = [text for stats in counts.input_split_stats for text in stats.evaluation_texts]
    all_documents = [WeightedSplit(input_split, 0) for input_split in counts.input_splits]
    texts = texts or read_evaluation_texts(all_documents, seed)
    return texts, "training"


def _evaluate_tokenizer(
    tokenizer: TokenizerFiles,
    corpus: Corpus,
    source_index: int,
    counts: SourceCounts,
    excluded_fraction: float,
    samples: list[EvaluationSample],
) -> SourceTrainingReport:
    """Return the source's report, and append the sample that it measures to `samples`."""
    backend_tokenizer = tokenizer.backend_tokenizer
    backend_tokenizer.encode_special_tokens = True
    input_split_stats = counts.input_split_stats
    texts, evaluated_on = _select_evaluation_texts(corpus, source_index, counts)
    encodings = [backend_tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    samples.append(EvaluationSample(corpus.job.sources[source_index].name, texts, encodings))
    unknown_id = backend_tokenizer.token_to_id(get_unknown_token(tokenizer.spec["model"]) or "")
    unknown_count = sum(token_id == unknown_id for ids in encodings for token_id in ids)
    token_count = max(sum(map(len, encodings)), 1)
    removed_counts = Counter[str]()
    for stats in input_split_stats:
        removed_counts.update(stats.read_stats.removed_counts or {})
    return SourceTrainingReport(
        removed_counts=dict(sorted(removed_counts.items())),
        name=corpus.job.sources[source_index].name,
        documents=sum(stats.document_count for stats in input_split_stats),
        empty_records=sum(stats.read_stats.empty_count for stats in input_split_stats),
        rejected_records=sum(stats.read_stats.rejected_count for stats in input_split_stats),
        text_bytes=counts.text_bytes,
        left_out=excluded_fraction,
        bytes_per_token=sum(len(text.encode()) for text in texts) / token_count,
        unknown_rate=unknown_count / token_count,
        round_trip=all(
            backend_tokenizer.decode(ids, skip_special_tokens=False) == text
            for ids, text in zip(encodings, texts)
        ),
        evaluated_on=evaluated_on if any(encodings) else None,
    )


def train_tokenizer(
    corpus: Corpus,
    training: TrainingConfig,
    blueprint: TokenizerBlueprint,
    cache_directory: str,
    pool: ActorPool,
    progress: Progress,
) -> tuple[TokenizerFiles, TrainingReport, VocabularyReport, RejectedRecords]:
    options, context = blueprint.options, blueprint.context
    pipeline, first_options = blueprint.pipeline, options
    if isinstance(blueprint, SuperBpeBlueprint):
        pipeline = blueprint.subword_pipeline
        first_options = replace(options, vocab_size=blueprint.transition_size)
    source_counts = count_words(corpus, pipeline, cache_directory, pool, progress)
    rejected_records = RejectedRecords(
        [input_split for counts in source_counts for input_split in counts.input_splits],
        [stats.read_stats for counts in source_counts for stats in counts.input_split_stats],
        [counts.directory for counts in source_counts for _ in counts.input_splits],
    )
    _check_sample_not_empty(corpus, source_counts, "--train-sample")
    check_not_empty(sum(counts.text_bytes for counts in source_counts), rejected_records)
    with progress.track_stage("train", first_options.vocab_size, "token") as on_progress:
        workers: Any  # its worker class depends on the model
        stride = 1
        if isinstance(blueprint, ParityBlueprint):
            workers, distinct_word_count, excluded_fractions = distribute_languages(
                pool, _list_language_spills(corpus, source_counts), training.max_words
            )
        else:
            workers, distinct_word_count, excluded_fractions, stride = distribute_word_counts(
                pool,
                _list_source_spills(corpus, source_counts),
                training.max_words,
                corpus.job.input.seed,
                is_unigram=isinstance(options, UnigramOptions),
            )
        if corpus.job.packing:
            pool.runner.prepare_map_batches(PACK_MODULE_NAME)
        if isinstance(blueprint, ParityBlueprint):
            model = train_parity_bpe(blueprint, workers, on_progress)
        else:
            model = train_model(first_options, workers, context, on_progress)
    notes = [format_sample_note(stride)] if stride > 1 else []
    if isinstance(blueprint, SuperBpeBlueprint):
        model, workers, note = _run_superword_stage(
            corpus, blueprint, model, cache_directory, pool, progress
        )
        notes.append(note)
    count_scale = _PHRASE_COUNT_SCALE if isinstance(blueprint, SuperBpeBlueprint) else 1
    token_counts = sum_token_counts(workers, count_scale)
    pool.scale_down(0)
    tokenizer = blueprint.build_tokenizer(model)
    samples: list[EvaluationSample] = []
    source_reports = [
        _evaluate_tokenizer(
            tokenizer, corpus, source_index, counts, excluded_fractions[source_index], samples
        )
        for source_index, counts in enumerate(source_counts)
    ]
    must_be_lossless = context.byte_level and context.has_user_special_tokens
    if must_be_lossless and not all(report.round_trip for report in source_reports):
        raise RuntimeError("decode(encode(text)) != text for the trained byte-level tokenizer")
    if warning := format_vocab_size_warning(options, model):
        notes.append(warning)
    if fallback_reason := build_pre_tokenizer(pipeline)[1]:
        notes.append(
            f"Counted words with the slower fallback pre-tokenizer because of {fallback_reason}."
        )
    vocab_size = tokenizer.backend_tokenizer.get_vocab_size()
    report = TrainingReport(model["type"], vocab_size, distinct_word_count, source_reports, notes)
    vocabulary = build_vocabulary_report(tokenizer, context.base_model, samples, token_counts)
    return tokenizer, report, vocabulary, rejected_records
