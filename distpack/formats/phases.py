"""What an output records so that a later phase can continue it with `--after`.

An Arrow or Parquet output needs no such record of its own, because its shards trace each sequence
to its input record. It keeps a copy for each earlier phase, so naming the last phase is enough.
"""

from compression import zstd
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

OWN_USAGE_PATH = "records.usage"  # only for `--format bin`, whose shards have no origin columns
VALIDATION_HASHES_PATH = "validation.hashes"  # only if `--validation` is a token count


class PhaseFile(Struct, array_like=True):
    """An input file of a phase. `corpus/signatures.py` defines the last three fields."""

    name: str
    source_index: int
    record_count: int
    signature: str
    version: str
    content_hash: str | None


class Phase(Struct):
    """A finished output, as the `run.json` of each later phase describes it."""

    fingerprint: str
    settings: dict[str, Any]
    files: list[PhaseFile]
    source_epochs: list[float]  # including those of the phases before it

    @property
    def usage_path(self) -> str:
        return f"phase-{self.fingerprint}.usage"


class RecordUsage(NamedTuple):
    """What the train split of a phase contains of each input record, as uint32 arrays."""

    copy_counts: np.ndarray  # of the sequences that start a document
    token_counts: np.ndarray  # including boundary tokens, modulo 2**32
    sequence_counts: np.ndarray

    @classmethod
    def allocate(cls, record_count: int) -> RecordUsage:
        return cls(*np.zeros((len(cls._fields), record_count), np.uint32))

    def get_range(self, start: int, end: int) -> RecordUsage:
        return RecordUsage(*(counts[start:end] for counts in self))

    def add_usage(self, indices: np.ndarray | slice, other: RecordUsage) -> None:
        """Add `other` at `indices`, which are distinct."""
        for counts, other_counts in zip(self, other):
            counts[indices] += other_counts

    def to_bytes(self) -> bytes:
        return zstd.compress(np.concatenate(self, dtype="<u4").view(np.uint8), 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> RecordUsage:
        return cls(*np.frombuffer(zstd.decompress(data), "<u4").reshape(len(cls._fields), -1))
