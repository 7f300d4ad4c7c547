"""Measures several tokenizers on the same sample of each source."""

import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distpack import storage
from distpack.config import ComparisonConfig, Source
from distpack.corpus.files import Corpus
from distpack.driver.comparison_config import build_comparison_config
from distpack.driver.comparison_sample import iter_source_samples
from distpack.errors import DistpackError
from distpack.formats.comparison import (
    Comparison,
    GiniBasis,
    SourceSampleSummary,
    TokenizerComparison,
    TokenizerMetrics,
)
from distpack.formats.manifest import encode_indented_json
from distpack.reporting.comparison import iter_comparison_lines
from distpack.reporting.pages import render_comparison
from distpack.runtime.progress import Progress, escape_control_characters
from distpack.tokenizer.encoder import build_encoder
from distpack.tokenizer.files import get_max_token_id, get_unknown_token, load_tokenizer
from distpack.tokenizer.pre_tokenization.text_batch import TextBatch
from distpack.trainers.parallel_text import read_parallel_texts

# The default sample has this much of each source, unless that would exceed the total.
_DEFAULT_SOURCE_BYTES = 4_000_000
_DEFAULT_TOTAL_BYTES = 64_000_000
_DOCUMENTS_PER_BATCH = 4096


class _EncodingCounts(NamedTuple):
    token_counts: np.ndarray  # by token id
    restored_document_count: int
    dropped_character_count: int


def _divide(dividend: float, divisor: float) -> float | None:
    return dividend / divisor if divisor else None


def _compute_gini(values: Sequence[float]) -> float | None:
    if len(values) < 2:
        return None
    coefficients = 2 * np.arange(len(values)) - (len(values) - 1)
    return _divide(float(coefficients @ np.sort(values)), len(values) * sum(values))


def _select_gini_basis(sources: Sequence[Source]) -> GiniBasis:
    if all(source.parallel_text for source in sources):
        return "parallel_text"
    return "parity_ratio" if all(source.parity_ratio for source in sources) else "bytes"


class _TokenizerEvaluator:
    """Accumulates the measurements of one tokenizer, one source at a time."""

    def __init__(self, name: str) -> None:
        tokenizer = load_tokenizer(name)
        self._name, self._backend_tokenizer = storage.redact_uri(name), tokenizer.backend_tokenizer
        self._encoder = build_encoder(tokenizer.spec, allow_dropped=True)
        self._vocab_size = self._backend_tokenizer.get_vocab_size()
        unknown_token = get_unknown_token(tokenizer.spec["model"])
        self._unknown_id = self._backend_tokenizer.token_to_id(unknown_token or "")
        self._id_count = get_max_token_id(tokenizer.spec) + 1
        self._total_counts = _EncodingCounts(np.zeros(self._id_count, np.int64), 0, 0)
        self._source_metrics: dict[str, TokenizerMetrics] = {}
        self._source_costs: list[float] = []

    def _encode_texts(self, texts: list[str]) -> _EncodingCounts:
        token_counts, restored_count, dropped_count = np.zeros(self._id_count, np.int64), 0, 0
        for start in range(0, len(texts), _DOCUMENTS_PER_BATCH):
            batch = texts[start : start + _DOCUMENTS_PER_BATCH]
            ids = self._encoder.encode(TextBatch.from_documents([text.encode() for text in batch]))
            token_counts += np.bincount(ids.flat, minlength=self._id_count)
            dropped_count += self._encoder.dropped_character_count
            decoded = self._backend_tokenizer.decode_batch(ids.tolist(), skip_special_tokens=False)
            restored_count += sum(map(str.__eq__, decoded, batch))
        return _EncodingCounts(token_counts, restored_count, dropped_count)

    def _compute_metrics(
        self, counts: _EncodingCounts, samples: list[SourceSampleSummary]
    ) -> TokenizerMetrics:
        token_count = int(counts.token_counts.sum())
        unknown_count = 0 if self._unknown_id is None else counts.token_counts[self._unknown_id]
        return TokenizerMetrics(
            tokens=token_count,
            bytes_per_token=_divide(sum(sample.text_bytes for sample in samples), token_count),
            tokens_per_word=_divide(token_count, sum(sample.words for sample in samples)),
            unknown_rate=_divide(int(unknown_count), token_count),
            round_trip=counts.restored_document_count / sum(sample.documents for sample in samples),
            vocabulary_used=int(np.count_nonzero(counts.token_counts)) / max(self._vocab_size, 1),
            dropped_characters=counts.dropped_character_count,
        )

    def measure_source(
        self, sample: SourceSampleSummary, texts: list[str], parallel_lines: list[str], ratio: float
    ) -> None:
        """The source's cost is the tokens of `parallel_lines`, or `ratio` times tokens per byte."""
        try:
            counts = self._encode_texts(texts)
            if parallel_lines:
                cost = self._encode_texts(parallel_lines).token_counts.sum()
            else:
                cost = ratio * counts.token_counts.sum() / sample.text_bytes
        except DistpackError as error:
            raise DistpackError(
                f"{self._name} cannot encode source {sample.name!r}: {error}"
            ) from None
        self._source_costs.append(float(cost))
        self._source_metrics[sample.name] = self._compute_metrics(counts, [sample])
        self._total_counts = _EncodingCounts(*map(operator.add, self._total_counts, counts))

    def summarize_sources(self, samples: list[SourceSampleSummary]) -> TokenizerComparison:
        gini = _compute_gini(self._source_costs)
        total = self._compute_metrics(self._total_counts, samples)
        return TokenizerComparison(self._vocab_size, gini, total, self._source_metrics)


def _validate_output_files(config: ComparisonConfig, corpus: Corpus) -> None:
    used_locations = {file.location: "an input file" for file in corpus.files}
    for source in corpus.job.sources:
        if source.parallel_text:
            used_locations[storage.normalize_location(source.parallel_text)] = "an input file"
    for flag, name in (("--json", config.json), ("--report", config.report)):
        if name:
            location = storage.normalize_location(name)
            is_directory = storage.get_file_type(location) == "directory"
            if conflict := "a directory" if is_directory else used_locations.get(location):
                raise DistpackError(
                    f"{flag} {storage.redact_uri(name)} is {conflict}. Name another file."
                )
            used_locations[location] = f"also the file of {flag}"


def _summarize_sample(
    source_name: str, texts: list[str], rejected_count: int
) -> SourceSampleSummary:
    if not texts:
        raise DistpackError(
            f"The sample of source {source_name!r} has no valid, non-empty text. Check "
            "--text-field and --filter, or remove the source."
        )
    text_bytes = sum(len(text.encode()) for text in texts)
    word_count = sum(len(text.split()) for text in texts)
    return SourceSampleSummary(source_name, len(texts), text_bytes, word_count, rejected_count)


def _write_file(name: str, data: bytes) -> None:
    location = storage.normalize_location(name)
    if storage.is_local(location):
        # `storage.write_bytes` would replace a device or a link, such as /dev/stdout.
        storage.create_directory(storage.get_parent(location))
        with storage.convert_os_errors(location, "write"):
            Path(location).write_bytes(data)
    else:
        storage.write_bytes(location, data)


def compare_tokenizers(settings: Mapping[str, Any]) -> Comparison:
    """Measure the tokenizers, print the table, and write the files that `settings` name."""
    config, job = build_comparison_config(settings)
    corpus = Corpus(job)
    _validate_output_files(config, corpus)
    gini_basis = _select_gini_basis(job.sources)
    parallel_texts: list[list[str]] = [[] for _ in job.sources]
    if gini_basis == "parallel_text":
        parallel_texts = read_parallel_texts(job.sources)
    evaluators = {storage.redact_uri(name): _TokenizerEvaluator(name) for name in config.tokenizers}
    default_bytes = min(_DEFAULT_SOURCE_BYTES, _DEFAULT_TOTAL_BYTES // len(job.sources))
    source_samples = iter_source_samples(corpus, config.sample_bytes or default_bytes)
    samples = []
    with Progress(config.quiet).track_stage("compare", len(job.sources), "source") as on_progress:
        for source, sample, parallel_lines in zip(job.sources, source_samples, parallel_texts):
            samples.append(_summarize_sample(source.name, *sample))
            ratio = source.parity_ratio if gini_basis == "parity_ratio" else None
            for evaluator in evaluators.values():
                evaluator.measure_source(samples[-1], sample.texts, parallel_lines, ratio or 1)
            on_progress(1)
    results = {name: evaluator.summarize_sources(samples) for name, evaluator in evaluators.items()}
    comparison = Comparison(samples, results, gini_basis)
    if not config.quiet:
        lines = map(escape_control_characters, iter_comparison_lines(comparison))
        print("\n".join(lines), flush=True)
    if config.json:
        _write_file(config.json, encode_indented_json(comparison))
    if config.report:
        _write_file(config.report, render_comparison(comparison).encode())
    return comparison
