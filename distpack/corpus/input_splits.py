"""Input files, byte ranges of them, and the input splits that group those ranges into tasks."""

from typing import TYPE_CHECKING, NamedTuple

from distpack.config import InputFormat

if TYPE_CHECKING:
    from distpack.corpus.conditions import Condition


class InputFile(NamedTuple):
    """A file of a source, as it was when it was listed. `signatures.py` defines the signatures."""

    location: str
    name: str  # relative to its source, so that it is unchanged when the source is moved
    size: int
    signature: str
    format: InputFormat
    compression: str | None
    version: str = ""
    content_hash: str | None = None
    text_delimiter: str | None = None  # only for a text file
    is_validation: bool = False  # a shard of an earlier output's validation split
    reader_revision: int = 0  # nonzero if release 0.1.0 may have read other records from it

    def get_read_options(self) -> tuple[object, ...]:
        """Return what else determines the records. It is empty at the defaults, as in 0.1.0."""
        options = self.text_delimiter, self.reader_revision
        return options if any(options) else ()


class FileRange(NamedTuple):
    """The records of a file that start within the byte range `[start, end)`."""

    file_index: int
    file: InputFile
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Removals(NamedTuple):
    """A file that `removals.py` has written."""

    directory: str
    file_name: str

    @property
    def checksum(self) -> str:
        return self.file_name.partition("-")[2]


class InputSplit(NamedTuple):
    """The input of one task. `key` is a fingerprint of its content, independent of its location."""

    source_index: int
    text_field: str
    file_ranges: tuple[FileRange, ...]
    key: str
    conditions: tuple[Condition, ...] = ()  # only the records that meet them all are read
    removals: Removals | None = None

    def get_selection_key(self) -> tuple[object, ...]:
        """Return what determines the records that are left out. It is empty if none is."""
        condition_keys = tuple(condition.get_key() for condition in self.conditions)
        return condition_keys + ((self.removals.checksum,) if self.removals else ())

    @property
    def size(self) -> int:
        return sum(file_range.size for file_range in self.file_ranges)
