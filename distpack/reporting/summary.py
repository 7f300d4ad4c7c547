"""Formats the summary that a job prints."""

from collections.abc import Iterator
from dataclasses import asdict

from distpack.formats.manifest import Manifest
from distpack.reporting.curation import iter_curation_lines
from distpack.reporting.health import iter_health_lines
from distpack.runtime.progress import format_count


def _iter_training_lines(manifest: Manifest) -> Iterator[str]:
    if training := manifest.training:
        yield (
            f"Tokenizer: {training.model}, {format_count(training.vocab_size, 'token')}, from "
            f"{format_count(training.distinct_words, 'distinct word')}"
        )
        for source in training.sources:
            metrics = {
                format_count(source.documents, "document"): True,
                f"{source.empty_records:,} empty": source.empty_records,
                f"{source.rejected_records:,} rejected (in rejects.jsonl)": source.rejected_records,
                **{
                    format_count(count, cause.replace("_", " ").removesuffix("s")): True
                    for cause, count in source.removed_counts.items()
                },
                f"{source.bytes_per_token:.2f} bytes per token on {source.evaluated_on} text": (
                    source.evaluated_on
                ),
                f"{source.unknown_rate:.3%} unknown": source.evaluated_on,
                "round trip exact": source.evaluated_on and source.round_trip,
                f"{source.left_out:.3%} of text excluded by --max-words": source.left_out,
            }
            text = ", ".join(metric for metric, is_shown in metrics.items() if is_shown)
            yield f"  {source.name}: {text}"
        yield from training.notes


def list_ledger_entries(manifest: Manifest) -> list[tuple[str, int]]:
    """Return the label and the value of each nonzero count."""
    counts = asdict(manifest.ledger)
    return [(name.replace("_", " "), count) for name, count in counts.items() if count]


def _iter_source_lines(manifest: Manifest) -> Iterator[str]:
    has_earlier_phases = "after" in manifest.settings
    is_single_pass = all(source.epochs == 1 for source in manifest.sources)
    if len(manifest.sources) < 2 and is_single_pass and not has_earlier_phases:
        return
    for source in manifest.sources:
        tokens = format_count(source.packed_tokens, "token")
        outcome = f"{source.achieved_share:.2%} achieved, {tokens}, {source.epochs:.2f} epochs"
        if manifest.settings["format"] == "megatron":
            outcome = f"for Megatron to sample from {tokens}"
        elif has_earlier_phases:
            outcome += " over all phases"
        yield f"  {source.name}: {source.requested_share:.2%} of tokens requested, {outcome}"


def iter_summary_lines(manifest: Manifest) -> Iterator[str]:
    yield from iter_curation_lines(manifest)
    yield from _iter_training_lines(manifest)
    stats = manifest.packing_stats
    if manifest.splits:
        yield (
            f"Packed {stats.packed_sequences:,} of "
            f"{format_count(stats.total_sequences, 'sequence')} into "
            f"{format_count(stats.num_packed_sequences, 'row')} of "
            f"{format_count(stats.seq_len, 'token')}: {stats.avg_efficiency:.3%} full, "
            f"{stats.avg_sequences_per_pack:.2f} sequences per row, "
            f"{format_count(stats.tokens_saved, 'padding token')} saved"
        )
    elif manifest.shards:
        count_text = format_count(stats.packed_sequences, "document")
        if manifest.dtype:
            file_count = format_count(len(manifest.shards), "flat file")
            yield f"Wrote {count_text} to {file_count} of {manifest.dtype}"
        else:
            yield f"Wrote {count_text} for Megatron; see blend.txt"
    for name, split in manifest.splits.items():
        yield (
            f"  {name}: {format_count(split.rows, 'row')} by {split.method}; lower bound "
            f"{split.lower_bound:,} ({split.bound})"
        )
    yield from _iter_source_lines(manifest)
    if manifest.shards:
        yield "Ledger: " + ", ".join(
            format_count(count, label.removesuffix("s"))
            for label, count in list_ledger_entries(manifest)
            if not label.startswith("template dropped")  # the health summary lists these
        )
    yield from iter_health_lines(manifest)
    yield from manifest.notes
