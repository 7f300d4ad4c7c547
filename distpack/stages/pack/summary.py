"""Describes the output of the pack stage in the manifest."""

from collections import Counter
from dataclasses import asdict, replace

import msgspec
import numpy as np

from distpack.config import PackingConfig, Source
from distpack.corpus.files import Corpus
from distpack.corpus.source_settings import list_tasks
from distpack.formats.health import Health, limit_counts
from distpack.formats.manifest import Manifest, SourceSummary
from distpack.formats.stats import PackingStats
from distpack.packing.mixing import compute_requested_fractions
from distpack.stages.encode import EncodedCorpus
from distpack.stages.pack.kept_fields import resolve_field_types
from distpack.stages.pack.stage import PackOutput, PackPlan

_MIX_TOLERANCE = 0.005  # the largest difference from a requested fraction that needs no note


def _summarize_sources(
    sources: tuple[Source, ...],
    packing: PackingConfig,
    encoded: EncodedCorpus,
    plan: PackPlan,
    output: PackOutput,
) -> list[SourceSummary]:
    packed_counts: Counter[int] = Counter()
    for shard_commit in output.shard_commits:
        if shard_commit.shard.split == "train":
            packed_counts.update(shard_commit.source_token_counts)
    fractions = compute_requested_fractions(sources, plan.source_sizes, packing)
    summaries = [
        SourceSummary(
            name=source.name,
            replay=source.replay,
            packed_tokens=packed_counts[index],
            requested_share=float(fractions[index]),
            achieved_share=packed_counts[index] / packed_counts.total(),
            epochs=(size.used_count + packed_counts[index]) / max(size.token_count, 1),
        )
        for index, (source, size) in enumerate(zip(sources, plan.source_sizes))
    ]
    for input_split, commit in zip(encoded.input_splits, encoded.task_commits):
        summary = summaries[input_split.source_index]
        summary.text_bytes += commit.text_bytes
        summary.tokens += sum(chunk.token_count for chunk in commit.chunks)
    return summaries


def _list_notes(
    packing: PackingConfig, encoded: EncodedCorpus, plan: PackPlan, sources: list[SourceSummary]
) -> list[str]:
    notes = []
    reasons = filter(None, (commit.fallback_reason for commit in encoded.task_commits))
    if reason := next(reasons, None):
        notes.append(f"Encoded with the slower fallback encoder, because of {reason}.")
    if packing.validation and "validation" not in plan.splits:
        notes.append("No document was selected by --validation, so that split is omitted.")
    if packing.after:
        notes += [
            f"Source {source.name!r} starts at its beginning: no earlier phase used its documents."
            for source, size in zip(sources, plan.source_sizes)
            if not size.used_count
        ]
    if packing.format != "megatron":
        notes += [
            f"Source {source.name!r} has {source.achieved_share:.1%} of the tokens instead of the "
            f"requested {source.requested_share:.1%}, because its documents are large relative to "
            "the token budget."
            for source in sources
            if abs(source.achieved_share - source.requested_share) > _MIX_TOLERANCE
        ]
    return notes


def _sum_histograms(histograms: list[list[int]]) -> list[int]:
    return np.sum(histograms, axis=0).tolist()


def summarize_pack(
    manifest: Manifest,
    corpus: Corpus,
    packing: PackingConfig,
    encoded: EncodedCorpus,
    plan: PackPlan,
    output: PackOutput,
) -> Manifest:
    """Return a copy of `manifest` that describes the shards, after checking the ledger."""
    shard_commits = output.shard_commits
    excluded_count = plan.ledger.dropped_documents + plan.ledger.truncated_documents
    stats = sum(
        (commit.stats for commit in shard_commits), PackingStats(total_sequences=excluded_count)
    )
    document_count = sum(commit.document_count for commit in shard_commits)
    ledger = replace(plan.ledger, packed_documents=document_count, packed_tokens=stats.tokens)
    if dropped_count := sum(commit.dropped_character_count or 0 for commit in encoded.task_commits):
        ledger = replace(ledger, dropped_characters=dropped_count)
    counts = Counter[str]()
    tasks = list_tasks(corpus.job)
    for input_split, commit in zip(encoded.input_splits, encoded.task_commits):
        counts.update(commit.counts or {})
        counts.update(commit.read_stats.removed_counts or {})
        if tasks[input_split.source_index] == "text":
            token_count = sum(chunk.token_count for chunk in commit.chunks)
            counts.update(encoded_tokens=token_count, trained_tokens=token_count)
    ledger = replace(ledger, **{name: counts[name] for name in asdict(ledger) if name in counts})
    health = Health.from_counts(limit_counts(counts))
    has_health = packing.uses_chat_template or health.trained_tokens < health.encoded_tokens
    if mismatches := ledger.find_count_mismatches():
        raise RuntimeError(f"the ledger is inconsistent: {'; '.join(mismatches)}")
    sources = _summarize_sources(corpus.job.sources, packing, encoded, plan, output)
    return msgspec.structs.replace(
        manifest,
        fingerprints={**manifest.fingerprints, "input": f"{plan.input_digest:016x}"},
        stats=stats.to_dict(),
        ledger=ledger,
        health=health if has_health else msgspec.UNSET,
        kept_fields=resolve_field_types(encoded) or msgspec.UNSET,
        splits=output.split_summaries,
        sources=sources,
        notes=manifest.notes + _list_notes(packing, encoded, plan, sources),
        length_histogram=_sum_histograms([commit.length_histogram for commit in shard_commits]),
        fill_histogram=_sum_histograms([commit.fill_histogram for commit in shard_commits]),
        shards=[commit.shard for commit in shard_commits],
        inputs=plan.inputs,
    )
