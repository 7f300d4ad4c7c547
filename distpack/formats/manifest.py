"""`manifest.json`, which is written last and marks an output as finished."""

from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

import msgspec
from msgspec import Struct

from distpack import storage
from distpack.errors import DistpackError
from distpack.formats.curation import CurationReport
from distpack.formats.field_types import FieldType
from distpack.formats.health import Health
from distpack.formats.stats import Ledger, PackingStats

FORMAT_VERSION = 1
HISTOGRAM_BIN_COUNT = 32  # equal-width bins from 0 to `seq_len`


class FileInfo(Struct):
    path: str
    size: int
    checksum: str  # XXH3-128

    def __post_init__(self) -> None:
        path = PurePosixPath(self.path)
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"path {self.path!r} is outside the output directory")


class RowIndexInfo(FileInfo):
    summary_size: int  # the summary is at the end of the file
    summary_checksum: str


class ShardInfo(FileInfo, omit_defaults=True):
    split: str
    rows: int
    sequences: int
    tokens: int
    index: FileInfo | None = None  # the `.idx` file of a `.bin` shard
    source: int | None = None  # Megatron only: the source index
    row_index: RowIndexInfo | None = None  # see `formats/row_index.py`

    def list_files(self) -> list[FileInfo]:
        return [file for file in (self, self.index, self.row_index) if file]


class SplitSummary(Struct):
    rows: int
    lower_bound: int
    bound: str
    method: str


class SourceSummary(Struct):
    """`text_bytes` and `tokens` describe the input; the other counts, the train split."""

    name: str
    replay: bool
    packed_tokens: int
    requested_share: float
    achieved_share: float
    epochs: float
    text_bytes: int = 0
    tokens: int = 0


class InputSummary(Struct):
    name: str
    source: int
    records: int = 0


class SourceTrainingReport(Struct, omit_defaults=True):
    """The tokenizer training statistics of one source.

    `left_out` is the fraction excluded by `max_words`. `bytes_per_token`, `unknown_rate` and
    `round_trip` are measured on a sample of the text that `evaluated_on` names: "held-out",
    "unsampled" or "training". It is None if there was no text to measure.
    """

    name: str
    documents: int
    empty_records: int
    rejected_records: int
    text_bytes: int
    left_out: float
    bytes_per_token: float
    unknown_rate: float
    round_trip: bool
    evaluated_on: str | None = "training"
    removed_counts: dict[str, int] = {}  # by the name of a `Ledger` field


class TrainingReport(Struct):
    model: str
    vocab_size: int
    distinct_words: int
    sources: list[SourceTrainingReport]
    notes: list[str]


class Manifest(Struct):
    format_version: int
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    stats: dict[str, int | float] = msgspec.field(default_factory=PackingStats().to_dict)
    ledger: Ledger = Ledger()
    splits: dict[str, SplitSummary] = {}
    sources: list[SourceSummary] = []
    training: TrainingReport | None = None
    notes: list[str] = []
    length_histogram: list[int] = []
    fill_histogram: list[int] = []
    shards: list[ShardInfo] = []
    files: list[FileInfo] = []  # non-shard files that depend only on the input and settings
    inputs: list[InputSummary] = []
    health: Health | msgspec.UnsetType = msgspec.UNSET  # only for labelled data
    dtype: str | msgspec.UnsetType = msgspec.UNSET  # of the token ids, only for --format bin
    pad_id: int | msgspec.UnsetType = msgspec.UNSET  # saves a rank from reading the tokenizer
    kept_fields: dict[str, FieldType] | msgspec.UnsetType = msgspec.UNSET
    curation: CurationReport | msgspec.UnsetType = msgspec.UNSET  # only if records can be removed
    checksum: str = ""  # of all other fields

    @property
    def packing_stats(self) -> PackingStats:
        return PackingStats.from_dict(self.stats)

    def list_files(self) -> list[FileInfo]:
        return [*self.files, *(file for shard in self.shards for file in shard.list_files())]

    def to_json(self) -> bytes:
        manifest_fields = msgspec.to_builtins(self)
        return encode_indented_json(
            {**manifest_fields, "checksum": compute_manifest_checksum(manifest_fields)}
        )


def compute_shard_fingerprint(shards: Iterable[ShardInfo]) -> str:
    """Return a hash that changes whenever the content or order of `shards` does."""
    return storage.compute_fingerprint([shard.checksum for shard in shards])


def compute_manifest_checksum(manifest_fields: dict[str, Any]) -> str:
    return storage.compute_fingerprint({**manifest_fields, "checksum": ""})


def encode_indented_json(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


class _ManifestVersion(Struct):
    format_version: int


def read_manifest(directory: str) -> Manifest:
    location = storage.join_location(directory, "manifest.json")
    data = storage.read_bytes_or_none(location)
    if data is None:
        raise DistpackError(
            f"{storage.redact_uri(directory)} has no manifest.json, so it is not a finished "
            "output. Check the path, or run the job's command again to finish it."
        )
    try:
        version = msgspec.json.decode(data, type=_ManifestVersion).format_version
        if version > FORMAT_VERSION:
            raise DistpackError(
                f"{storage.redact_uri(directory)} has format version {version}, but this release "
                f"supports versions up to {FORMAT_VERSION}. Upgrade distpack."
            )
        return msgspec.json.decode(data, type=Manifest)
    except ValueError as error:
        raise DistpackError(
            f"{storage.redact_uri(location)} is corrupt or is not a distpack manifest "
            f"({error}). Copy it again."
        ) from None
