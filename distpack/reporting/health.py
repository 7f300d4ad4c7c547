"""Formats the health summary, for the terminal, the report and the dry run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import islice
from typing import Any

from distpack.formats.health import Health, limit_counts
from distpack.formats.manifest import Manifest
from distpack.runtime.progress import format_count

_MAX_LISTED_NAMES = 8


def _format_named_counts(counts: Mapping[str, int]) -> str:
    items = (f"{name} ({count:,})" for name, count in islice(counts.items(), _MAX_LISTED_NAMES))
    remaining_count = len(counts) - _MAX_LISTED_NAMES
    return ", ".join(items) + (f" and {remaining_count:,} more" if remaining_count > 0 else "")


def _iter_lines(health: Health, ledger_counts: Mapping[str, Any]) -> Iterator[str]:
    if not health.encoded_tokens:
        return
    yield (
        f"Trained tokens: {health.trained_tokens / health.encoded_tokens:.1%} "
        f"({health.trained_tokens:,} of {health.encoded_tokens:,} encoded)"
    )
    if health.extra_sample_tokens:
        base_count = max(health.encoded_tokens - health.extra_sample_tokens, 1)
        yield (
            "Growth: the chat template rewrites earlier turns, so extra samples turned "
            f"{format_count(base_count, 'token')} into {health.encoded_tokens:,} "
            f"({health.encoded_tokens / base_count:.1f}×). To avoid that, pass --train-turns last, "
            "or a template that keeps earlier turns with --chat-template."
        )
    dropped_counts = {
        key.removeprefix("template_dropped_"): count
        for key, count in ledger_counts.items()
        if key.startswith("template_dropped_") and count
    }
    if dropped_counts:
        yield f"Content dropped by the chat template: {_format_named_counts(dropped_counts)}"
    if count := ledger_counts.get("identical_answer_records"):
        yield f"Excluded {format_count(count, 'record')} whose answers are identical."
    if count := health.undesirable_records:
        yield (
            f"Undesirable answers: {format_count(count, 'record')} with a false label. A "
            "language-modeling loss would train on them, so use a loss that reads the label, such "
            "as KTO."
        )
    if health.quoted_markers:
        yield (
            f"Markers quoted as text: {_format_named_counts(health.quoted_markers)}. "
            "To keep a marker's id, list it in --allow-markers."
        )
    if health.unread_fields:
        yield (
            f"Fields that nothing read: {_format_named_counts(health.unread_fields)}. "
            "To read one, name it with --field-map."
        )
    if health.unknown_roles:
        yield (
            f"Unknown roles: {_format_named_counts(health.unknown_roles)}. Their messages are "
            "rendered as prompts. To train on one as an answer, rename its role to assistant."
        )
    if health.undeclared_stop_tokens:
        yield (
            f"Answers end with {', '.join(health.undeclared_stop_tokens)}, which is not an EOS "
            "token of this tokenizer. Add it to eos_token_id in the model's "
            "generation_config.json, so that generation stops there."
        )


def iter_health_lines(manifest: Manifest) -> Iterator[str]:
    return _iter_lines(manifest.health or Health(), asdict(manifest.ledger))


def iter_estimated_health_lines(counts: Counter[str]) -> Iterator[str]:
    """Yield the summary of an encoder's `counts`, which a dry run has scaled to the whole input."""
    rounded_counts = limit_counts(Counter({key: round(count) for key, count in counts.items()}))
    return _iter_lines(Health.from_counts(rounded_counts), rounded_counts)
