"""Formats the summary lines about filtered, duplicate and contaminated documents."""

from collections.abc import Iterator

from distpack.formats.curation import REMOVED_TABLE_PATH
from distpack.formats.manifest import Manifest
from distpack.runtime.progress import format_count

_MAX_LISTED_REFERENCE_FILES = 10


def iter_curation_lines(manifest: Manifest) -> Iterator[str]:
    if not (report := manifest.curation):
        return
    yield f"Removed records, which {REMOVED_TABLE_PATH} lists:"
    for source in report.sources:
        counts = {
            f"{source.filtered:,} filtered": source.filtered,
            format_count(source.exact_duplicate, "exact duplicate"): source.exact_duplicate,
            format_count(source.near_duplicate, "near duplicate"): source.near_duplicate,
            f"{source.contaminated:,} contaminated": source.contaminated,
        }
        text = ", ".join(label for label, count in counts.items() if count) or "none"
        yield f"  {source.name}: {text}; kept {source.kept:,} of {source.records:,}"
    references = sorted(report.references, key=lambda reference: -reference.hits)
    for reference in references[:_MAX_LISTED_REFERENCE_FILES]:
        yield f"  reference {reference.name}: found in {format_count(reference.hits, 'document')}"
    if unlisted_count := len(references[_MAX_LISTED_REFERENCE_FILES:]):
        yield f"  and {format_count(unlisted_count, 'more reference file')} (see report.html)"
    if short_count := sum(reference.too_short for reference in references):
        total = format_count(sum(reference.records for reference in references), "reference record")
        yield f"  too short to use: {short_count:,} of {total}"
