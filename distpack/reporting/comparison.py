"""Arranges a comparison of tokenizers as tables, for the terminal and for its HTML page."""

from collections.abc import Iterator
from typing import NamedTuple

from rich.cells import cell_len

from distpack.formats.comparison import Comparison, TokenizerMetrics
from distpack.runtime.progress import format_count

COLUMN_TITLES = ("Bytes/token", "Tokens/word", "Unknown", "Round trip", "Vocab used")
_GINI_NOTES = {
    "bytes": "Gini compares the sources' tokens per byte. Scripts need different numbers of bytes, "
    "so to compare languages, give each source a parallel_text in a job file.",
    "parallel_text": "Gini compares the token counts of the sources' parallel_text.",
    "parity_ratio": "Gini compares the sources' tokens per byte, multiplied by their parity_ratio.",
}


class MetricsTable(NamedTuple):
    title: str
    sample_description: str
    metrics: dict[str, TokenizerMetrics]  # by tokenizer name


def _format_number(value: float | None, digit_count: int) -> str:
    return "–" if value is None else f"{value:.{digit_count}f}"


def _format_fraction(fraction: float | None) -> str:
    """Return a percentage that is 0% or 100% only if `fraction` is exactly that."""
    if fraction is None:
        return "–"
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    return f"{min(max(fraction, 0.0001), 0.9999):.2%}"


def format_metrics(metrics: TokenizerMetrics) -> list[str]:
    """Return one cell for each of `COLUMN_TITLES`."""
    fractions = metrics.unknown_rate, metrics.round_trip, metrics.vocabulary_used
    return [
        _format_number(metrics.bytes_per_token, 2),
        _format_number(metrics.tokens_per_word, 2),
        *map(_format_fraction, fractions),
    ]


def list_metrics_tables(comparison: Comparison) -> list[MetricsTable]:
    """Return a table for each source, and one for all of them if there are several."""
    results, samples = comparison.tokenizers.items(), comparison.samples
    groups = [
        (sample.name, [sample], {name: result.sources[sample.name] for name, result in results})
        for sample in samples
    ]
    if len(samples) > 1:
        groups.append(("All sources", samples, {name: result.total for name, result in results}))
    return [
        MetricsTable(
            title,
            f"{format_count(sum(sample.documents for sample in members), 'document')}, "
            f"{format_count(sum(sample.text_bytes for sample in members), 'byte')}",
            metrics,
        )
        for title, members, metrics in groups
    ]


def list_summary_rows(comparison: Comparison) -> list[list[str]]:
    """Return the header and one row for each tokenizer."""
    return [["Tokenizer", "Vocab size", "Tokens", "Gini"]] + [
        [name, f"{result.vocab_size:,}", f"{result.total.tokens:,}", _format_number(result.gini, 3)]
        for name, result in comparison.tokenizers.items()
    ]


def list_notes(comparison: Comparison) -> list[str]:
    notes = [_GINI_NOTES[comparison.gini_basis]] if len(comparison.samples) > 1 else []
    notes += [
        f"Skipped {format_count(sample.rejected, 'invalid record')} of source {sample.name}."
        for sample in comparison.samples
        if sample.rejected
    ]
    return notes + [
        f"{name} has no token for {format_count(count, 'character')} of the sample, and drops "
        f"{'it' if count == 1 else 'them'}."
        for name, result in comparison.tokenizers.items()
        if (count := result.total.dropped_characters)
    ]


def _iter_aligned_lines(rows: list[list[str]]) -> Iterator[str]:
    name_width, *widths = (max(map(cell_len, column)) for column in zip(*rows))
    for name, *cells in rows:
        padding = " " * (name_width - cell_len(name))
        yield "  ".join(["", name + padding, *map(str.rjust, cells, widths)])


def iter_comparison_lines(comparison: Comparison) -> Iterator[str]:
    for title, sample_description, metrics in list_metrics_tables(comparison):
        yield f"{title}: {sample_description}"
        rows = [[name, *format_metrics(values)] for name, values in metrics.items()]
        yield from _iter_aligned_lines([["Tokenizer", *COLUMN_TITLES], *rows])
        yield ""
    yield from _iter_aligned_lines(list_summary_rows(comparison))
    yield from list_notes(comparison)
