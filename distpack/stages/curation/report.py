"""Summarizes the decisions for the manifest, and reads the texts of a few pairs of duplicates."""

from collections import Counter, defaultdict
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from distpack.config import Source
from distpack.corpus.input_splits import InputSplit
from distpack.corpus.reader import InputSplitReader
from distpack.formats.curation import CAUSES, FILTERED, SourceOverlap, SourceRemovals
from distpack.stages.curation.contents import Contents
from distpack.stages.curation.decisions import DecisionGroup
from distpack.stages.curation.scan import RecordNumbering, ScanCommit, ScanSettings

_MAX_EXAMPLES = 8
_MAX_TEXT_BYTES = 1 << 16  # of an example, in which to look for the first difference
_EXCERPT_CHARACTERS = 300


def summarize_sources(
    sources: tuple[Source, ...],
    input_splits: list[InputSplit],
    scan_commits: list[ScanCommit],
    groups: list[DecisionGroup],
) -> list[SourceRemovals]:
    counts = [Counter[str]() for _ in sources]
    for input_split, commit in zip(input_splits, scan_commits):
        counts[input_split.source_index].update(
            records=sum(commit.read_stats.record_counts), kept=commit.count_rows("documents")
        )
    for group in groups:
        counts[group.source_index][CAUSES[group.cause_index]] += group.count
        counts[group.source_index]["kept"] -= group.count * (group.cause_index != FILTERED)
    return [SourceRemovals(source.name, **values) for source, values in zip(sources, counts)]


def list_overlaps(sources: tuple[Source, ...], groups: list[DecisionGroup]) -> list[SourceOverlap]:
    counts = Counter[tuple[int, int]]()
    for group in groups:
        if group.kept_source_index >= 0:
            counts[group.source_index, group.kept_source_index] += group.count
    return [
        SourceOverlap(sources[index].name, sources[kept_index].name, count)
        for (index, kept_index), count in sorted(counts.items())
    ]


class ExamplePair(NamedTuple):
    cause_index: int
    removed_id: int
    kept_id: int


def select_examples(groups: list[DecisionGroup]) -> list[ExamplePair]:
    """Take the first pairs of each combination of sources and cause, in turn."""
    ids_by_key = defaultdict[tuple[int, int, int], dict[int, int]](dict)
    for group in groups:
        ids_by_kept_id = ids_by_key[group.source_index, group.kept_source_index, group.cause_index]
        for removed_id, kept_id in group.examples:
            ids_by_kept_id.setdefault(kept_id, removed_id)
    ranked_pairs = sorted(
        (rank, key, ExamplePair(key[2], removed_id, kept_id))
        for key, ids_by_kept_id in ids_by_key.items()
        for rank, (kept_id, removed_id) in zip(range(3), ids_by_kept_id.items())
    )
    return sorted(pair for _, _, pair in ranked_pairs[:_MAX_EXAMPLES])


class TextsCommit(Struct):
    texts: dict[int, str]  # by record id

    def get_file_sizes(self) -> dict[str, int | None]:
        return {}


def read_example_texts(
    settings: ScanSettings, item: tuple[InputSplit, int, list[int]]
) -> TextsCommit:
    """`item` has an input split, its first id, and the ids to read. Reading stops at the last."""
    (input_split, first_id, selected_ids), texts = item, {}
    content_settings = settings.contents[input_split.source_index]._replace(needs_texts=True)
    parser = content_settings.build_parser(input_split.text_field)
    reader = InputSplitReader(input_split, parser, settings.skip_bad)
    numbering = RecordNumbering(input_split)
    for batch in reader:
        offsets = first_id + numbering.get_offsets(reader.read_stats)
        ids = offsets[batch.file_range_indices] + batch.record_indices
        for index in np.flatnonzero(np.isin(ids, selected_ids)):
            text = Contents.from_batch(batch).full_texts[index]
            texts[int(ids[index])] = text[:_MAX_TEXT_BYTES].decode(errors="ignore")
        if len(texts) == len(selected_ids):
            break
    return TextsCommit(texts)


def extract_excerpts(texts: list[str]) -> list[str]:
    """Return the part of each text around their first difference, or else its start."""
    start = (
        0 if texts[0] == texts[1] else max(len(commonprefix(texts)) - _EXCERPT_CHARACTERS // 3, 0)
    )
    end = start + _EXCERPT_CHARACTERS
    return ["…" * (start > 0) + text[start:end] + "…" * (len(text) > end) for text in texts]
