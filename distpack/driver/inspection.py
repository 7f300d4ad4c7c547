"""`distpack inspect`: an output's summary and decoded rows, with their fields and records."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tokenizers import Tokenizer

from distpack import storage
from distpack.errors import DistpackError
from distpack.formats.manifest import Manifest, read_manifest
from distpack.reporting.row_display import (
    DisplaySequence,
    format_sequence,
    iter_branches,
    read_display_rows,
)
from distpack.reporting.summary import iter_summary_lines
from distpack.runtime.progress import format_count

_MAX_SEQUENCES_PER_ROW = 6


def _format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _validate_options(manifest: Manifest, split: str | None, records: Sequence[str] | None) -> None:
    splits = dict.fromkeys(shard.split for shard in manifest.shards)
    if split and split not in splits:
        raise DistpackError(
            f"--split {split!r} is not a split of this output (its splits: "
            f"{', '.join(splits) or 'none'}). Pack with --validation for a validation split."
        )
    if records and not manifest.splits:
        raise DistpackError(
            "--records needs the origin of each sequence, which only Arrow and Parquet shards "
            "store. Omit it."
        )


def _iter_sequence_lines(
    backend_tokenizer: Tokenizer, sequence: DisplaySequence, max_tokens: int
) -> Iterator[str]:
    yield f"  {sequence.origin} ({format_count(len(sequence.ids), 'token')})"
    if sequence.fields:
        yield f"    fields: {_format_json(sequence.fields)}"
    for label, branch in iter_branches(sequence):
        yield f"    {label}{format_sequence(backend_tokenizer, branch, max_tokens)}"


def iter_inspect_lines(
    output: str,
    rows: int,
    start: int,
    tokens: int,
    split: str | None = None,
    records: Sequence[str] | None = None,
) -> Iterator[str]:
    """Yield the summary and decoded rows. The parameters are the options of the command."""
    output_directory = storage.normalize_location(output)
    manifest = read_manifest(output_directory)
    _validate_options(manifest, split, records)
    yield from iter_summary_lines(manifest)
    if not manifest.shards or not rows:
        return
    tokenizer_json = storage.read_bytes(storage.join_location(output_directory, "tokenizer.json"))
    try:
        backend_tokenizer = Tokenizer.from_buffer(tokenizer_json)
    except ValueError:
        yield "tokenizer.json is corrupt, so rows cannot be shown. Run distpack verify."
        return
    display_rows = read_display_rows(output_directory, manifest, rows, start, split)
    if not display_rows:
        yield f"\nThere is no row {start}. Rows are numbered from 0; decrease --start."
        return
    source_records: dict[Any, Any] = {}
    if records:
        from distpack.driver.source_records import read_source_records

        keys = {item.record_key for row in display_rows for item in row if item.record_key}
        source_records = read_source_records(output_directory, manifest, records, keys)
    # Someone who asks for the records is looking for one, so none is omitted.
    max_count = None if records else _MAX_SEQUENCES_PER_ROW
    for row_index, row in enumerate(display_rows, start):
        token_count = sum(len(sequence.ids) for sequence in row)
        yield f"\nRow {row_index}: {format_count(token_count, 'token')}; ⟦trained⟧"
        for sequence in row[:max_count]:
            yield from _iter_sequence_lines(backend_tokenizer, sequence, tokens)
            if sequence.record_key in source_records:
                yield f"    record: {_format_json(source_records[sequence.record_key])}"
            elif records:
                yield "    record: unavailable, because --records has no unchanged copy of its file"
        if omitted_count := len(row) - len(row[:max_count]):
            yield f"  and {format_count(omitted_count, 'more sequence')}"
