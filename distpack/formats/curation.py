"""The part of the manifest that describes filtered, duplicate and contaminated documents."""

from msgspec import Struct

REMOVED_TABLE_PATH = "removed.parquet"
# The values of that table's `cause` column. Intermediate files store their indices.
CAUSES = ("filtered", "exact_duplicate", "near_duplicate", "contaminated")
FILTERED, EXACT_DUPLICATE, NEAR_DUPLICATE, CONTAMINATED = range(len(CAUSES))


class SourceRemovals(Struct):
    name: str
    records: int = 0
    filtered: int = 0
    exact_duplicate: int = 0
    near_duplicate: int = 0
    contaminated: int = 0
    kept: int = 0  # excludes empty and rejected records


class SourceOverlap(Struct):
    """The number of documents of `source` whose kept copy is in `kept_source`."""

    source: str
    kept_source: str
    documents: int


class DocumentExcerpt(Struct):
    source: str
    file: str
    record: int
    text: str


class DuplicateExample(Struct):
    cause: str
    removed: DocumentExcerpt
    kept: DocumentExcerpt


class ReferenceFileSummary(Struct):
    """`hits` counts the documents that match the file, which may also match others."""

    name: str
    records: int
    too_short: int  # the records in which no string has enough words
    too_short_example: str
    hits: int = 0


class FrequentMatch(Struct):
    """`documents` counts those whose first match is `text`."""

    text: str
    file: str
    record: int
    documents: int


class CurationReport(Struct):
    sources: list[SourceRemovals]
    overlaps: list[SourceOverlap]
    examples: list[DuplicateExample]
    references: list[ReferenceFileSummary]
    frequent_matches: list[FrequentMatch]
    reference_fingerprint: str | None = None
