"""Estimates the output size, disk space and time of a job from its input size or a sample."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distpack import storage
from distpack.config import PackingConfig, Source
from distpack.corpus.reader import RecordBatch, build_text_parser
from distpack.driver.input_sample import ParserFactory, SampledBatch, read_input_sample
from distpack.driver.validation import ValidatedJob
from distpack.encoding.record_encoders import RecordEncoder, build_record_encoder
from distpack.formats.chunks import EXAMPLE_LENGTHS
from distpack.packing import mixing
from distpack.packing.segmentation import PackingPolicy, filter_and_segment_documents
from distpack.packing.strategies import build_strategy
from distpack.reporting.health import iter_estimated_health_lines
from distpack.reporting.row_display import DisplaySequence, format_sequence
from distpack.runtime.progress import format_count
from distpack.runtime.resources import get_local_cpu_count
from distpack.stages.pack.history import History
from distpack.tokenizer.files import TokenizerFiles
from distpack.tokenizer.pre_tokenization.pre_tokenizer import build_pre_tokenizer
from distpack.trainers.blueprint import TokenizerBlueprint
from distpack.trainers.models import train_model_in_process
from distpack.trainers.word_counts import WordCounter

_DISK_BYTES_PER_SECOND = 500e6


class _EncodedSample(NamedTuple):
    source_index: int
    document_table: np.ndarray
    scale: float


def _format_size(byte_count: float) -> str:
    from rich.filesize import decimal

    return decimal(round(byte_count))


def _format_input_size(validated_job: ValidatedJob) -> str:
    corpus = validated_job.corpus
    return f"Input: {format_count(len(corpus.files), 'file')}, {_format_size(corpus.size)}."


def format_scratch_estimate(validated_job: ValidatedJob, scratch_directory: str) -> str:
    message = _format_input_size(validated_job)
    if not validated_job.job.packing:
        return message
    # Token ids need about as many bytes as their text, and are stored twice: chunks and shuffle.
    required_bytes = 2 * validated_job.corpus.estimate_uncompressed_bytes()
    message += f" Scratch files may need about {_format_size(required_bytes)}"
    free_bytes = storage.get_free_bytes(scratch_directory)
    if free_bytes is not None and required_bytes > free_bytes:
        return (
            f"{message}, but the free space is {_format_size(free_bytes)}. "
            "Pass --scratch to use another directory."
        )
    return f"{message}."


def _train_on_sample(validated_job: ValidatedJob, blueprint: TokenizerBlueprint) -> TokenizerFiles:
    counter, pre_tokenize = WordCounter(), build_pre_tokenizer(blueprint.pipeline)[0]
    source_count = len(validated_job.job.sources)
    for sample in read_input_sample(validated_job.corpus, [build_text_parser] * source_count):
        counter.add(pre_tokenize(sample.batch.items))
    model = train_model_in_process(
        blueprint.options, counter.get_counts(), blueprint.context, lambda _: None
    )
    return blueprint.build_tokenizer(model)


def _encode_samples(
    encoders: list[RecordEncoder], samples: list[SampledBatch], counts: Counter[str]
) -> tuple[list[_EncodedSample], float]:
    """Return the samples' documents, and the estimated CPU seconds of one pass over the input."""
    encoded_samples, cpu_seconds = [], 0.0
    for source_index, batch, scale, read_seconds in samples:
        encoder, start_time = encoders[source_index], time.perf_counter()
        encoded_samples.append(_EncodedSample(source_index, encoder.encode(batch)[0].table, scale))
        counts.update({name: round(count * scale) for name, count in encoder.counts.items()})
        cpu_seconds += (read_seconds + time.perf_counter() - start_time) * scale
    return encoded_samples, cpu_seconds


def _estimate_rows(
    sources: tuple[Source, ...],
    packing: PackingConfig,
    policies: list[PackingPolicy],
    history: History,
    samples: list[_EncodedSample],
) -> tuple[list[str], int]:
    """Return the summary lines about the rows, and the estimated number of tokens to write."""
    sample_lengths, source_token_counts, long_count = [], [0] * len(sources), 0.0
    for source_index, table, scale in samples:
        policy = policies[source_index]
        segmented = filter_and_segment_documents(
            np.arange(len(table)), table["length"].astype(np.int64), table["first_target"], policy
        )
        sample_lengths.append(segmented.sequences.length)
        source_token_counts[source_index] += round(segmented.sequences.length.sum() * scale)
        long_count += segmented.filter_ledger.long_documents * scale
    if mixing.is_mixed(sources, packing):
        sizes = [history.estimate_source_size(*item) for item in enumerate(source_token_counts)]
        source_token_counts = mixing.compute_token_targets(sources, sizes, packing)
    token_count = sum(source_token_counts)
    lines = [f"Tokens to write: about {token_count:,}."]
    if long_count:
        overflows = sorted({policy.overflow for policy in policies} & {"drop", "error"})
        lines.append(
            f"Documents longer than --seq-len: about {long_count:,.0f} "
            f"(--overflow {' or '.join(overflows)})."
        )
    lengths = np.concatenate(sample_lengths)
    if packing.has_rows and len(lengths):
        efficiency = build_strategy(policy).estimate_efficiency(lengths)
        row_count = token_count / efficiency / policy.seq_len
        lines.append(f"Rows: about {row_count:,.0f} of {policy.seq_len:,}, {efficiency:.1%} full.")
    return lines, token_count


def _preview_first_document(
    tokenizer: TokenizerFiles, encoder: RecordEncoder, batch: RecordBatch
) -> tuple[str, int]:
    """Return the first document as text and token ids, and the stored bytes per token."""
    (table, columns), _ = encoder.encode(batch)
    columns.pop(EXAMPLE_LENGTHS, None)
    token_ids = columns["input_ids"][: table["length"][:1].sum()].tolist()
    is_target = (columns.get("labels", columns["input_ids"])[: len(token_ids)] >= 0).tolist()
    sequence = DisplaySequence("", token_ids, is_target)
    preview = (
        f"First record, {format_count(len(token_ids), 'token')} without boundary tokens; "
        f"⟦trained⟧:\n  {format_sequence(tokenizer.backend_tokenizer, sequence, 200)}\n"
        f"  {token_ids[:24]}"
    )
    return preview, sum(column.itemsize for column in columns.values())


def iter_dry_run_lines(validated_job: ValidatedJob) -> Iterator[str]:
    job, tokenizer = validated_job.job, validated_job.tokenizer
    yield f"Dry run: nothing was written. {_format_input_size(validated_job)}"
    if tokenizer is None:
        assert validated_job.blueprint
        tokenizer = _train_on_sample(validated_job, validated_job.blueprint)
        yield "These estimates use a tokenizer trained only on the sample."
    encoders = [build_record_encoder(tokenizer, encoding) for encoding in validated_job.encodings]

    record_counts = Counter[str]()
    parser_factories: list[ParserFactory] = [encoder.build_parser for encoder in encoders]
    samples = read_input_sample(validated_job.corpus, parser_factories, record_counts)
    encoder = encoders[samples[0].source_index]
    preview, bytes_per_token = _preview_first_document(tokenizer, encoder, samples[0].batch)
    yield preview

    counts = Counter[str]()
    encoded_samples, cpu_seconds = _encode_samples(encoders, samples, counts)
    document_count = sum(len(table) * scale for _, table, scale in encoded_samples)
    input_token_count = sum(
        int(table["length"].sum()) * scale for _, table, scale in encoded_samples
    )
    yield (
        f"Documents: about {document_count:,.0f}, "
        f"with {format_count(round(input_token_count), 'token')}."
    )

    if job.input.filter or any(source.filter for source in job.sources):
        filtered_count = record_counts["filtered"]
        fraction = filtered_count / max(filtered_count + document_count, 1)
        yield f"Filtered out: about {format_count(filtered_count, 'record')} ({fraction:.1%})."
    yield from iter_estimated_health_lines(counts)

    cpu_seconds *= bool(job.training) + bool(job.packing)
    if job.packing:
        policies = validated_job.build_policies(tokenizer)
        lines, token_count = _estimate_rows(
            job.sources, job.packing, policies, validated_job.history, encoded_samples
        )
        yield from lines
        shard_bytes = token_count * bytes_per_token
        scratch_bytes = input_token_count * bytes_per_token + shard_bytes
        yield (
            f"Disk: {_format_size(shard_bytes)} of shards, "
            f"{_format_size(scratch_bytes)} of scratch."
        )
        cpu_seconds += 2 * shard_bytes / _DISK_BYTES_PER_SECOND
    # `workers` is not capped at the local CPU count, because the job may run on a cluster.
    cpu_count = job.execution.workers or get_local_cpu_count()
    seconds = max(cpu_seconds / cpu_count, 1)
    yield f"Time: roughly {seconds:,.0f} s on {format_count(cpu_count, 'CPU')} of this type."
