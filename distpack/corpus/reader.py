"""Reads an input split into batches of parsed records, and counts the empty and rejected ones."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import UNSET, Struct, UnsetType

from distpack import storage
from distpack.corpus import tables
from distpack.corpus.blocks import (
    ALL_FIELDS,
    BLOCK_BYTES,
    MISSING,
    MISSING_FIELD_REMEDY,
    READ_ERRORS,
    Block,
    InvalidFileError,
    Utf8Text,
    format_missing_field_message,
    list_field_names,
    select_records,
)
from distpack.corpus.conditions import Condition, evaluate_conditions
from distpack.corpus.csv_files import read_csv
from distpack.corpus.input_splits import FileRange, InputSplit
from distpack.corpus.json_files import parse_line, read_json
from distpack.corpus.kept_fields import FieldCollector, MixedTypesError
from distpack.corpus.packed_rows import PACKED_ROW_FIELDS, unpack_rows
from distpack.corpus.record_batches import (
    RecordBatch,
    build_record_batch,
    build_record_keys,
    remove_empty_items,
)
from distpack.corpus.removals import REMOVAL_CAUSES, read_removals
from distpack.corpus.signatures import detect_changes
from distpack.corpus.text_files import read_text
from distpack.errors import DistpackError, InvalidRecordError, StorageError
from distpack.formats.intermediate_file import write_small_file
from distpack.kernels.text_array import TextArray
from distpack.runtime.cancellation import raise_if_cancelled

_READERS: dict[str, Callable[..., Iterator[Block]]] = {
    "json": read_json,
    "parquet": tables.read_parquet,
    "arrow": tables.read_arrow,
    "csv": read_csv,
    "tsv": read_csv,
    "text": read_text,
}


class MissingFieldError(InvalidRecordError):
    """A record lacks `field`. The reader adds the available fields to the message."""

    def __init__(self, field: str, remedy: str = MISSING_FIELD_REMEDY) -> None:
        self.field, self.remedy = field, remedy


class RecordParser(NamedTuple):
    """`parse` converts the values of `fields` to an item, which is falsy for an empty record.

    The optional `parse_fast` does the same for typical records, and raises `TypeError` or
    `ValueError` for all others. If `is_text`, it only encodes a string as UTF-8, so a reader's
    `TextArray` can replace its results. `collector` receives the values of the kept fields.
    """

    fields: tuple[str, ...]
    parse: Callable[..., Any]
    parse_fast: Callable[..., Any] | None = None
    is_text: bool = False
    collector: FieldCollector | None = None

    @property
    def all_fields(self) -> tuple[str, ...]:
        return (*self.fields, *self.collector.fields) if self.collector else self.fields


class ReadStats(Struct):
    """The counts of one input split. The lists have one item for each file range."""

    record_counts: list[int] = msgspec.field(default_factory=list, name="records")
    line_counts: list[int] = msgspec.field(default_factory=list, name="lines")
    empty_count: int = msgspec.field(default=0, name="empty")
    rejected_count: int = msgspec.field(default=0, name="rejected")
    rejects_file: str | None = None
    removed_counts: dict[str, int] | UnsetType = UNSET  # by the name of a `Ledger` field

    def get_removed_count(self, cause: str) -> int:
        return (self.removed_counts or {}).get(cause, 0)

    def add_removed_count(self, cause: str, count: int) -> None:
        if count:
            total_count = self.get_removed_count(cause) + count
            self.removed_counts = {**(self.removed_counts or {}), cause: total_count}


def encode_text(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        code_point = ord(text[error.start])
        cause = f"the lone surrogate U+{code_point:04X}"
        # Readers that decode a stream with `surrogateescape` map invalid bytes to this range.
        if 0xDC80 <= code_point <= 0xDCFF:
            cause += f" or the invalid UTF-8 byte 0x{code_point - 0xDC00:02x}"
        raise InvalidRecordError(f"the text has {cause}. Save it as valid UTF-8") from None


def build_text_parser(field: str) -> RecordParser:
    def parse_text(text: Any) -> bytes | None:
        if text is MISSING:
            raise MissingFieldError(field)
        if isinstance(text, Utf8Text):
            return text
        if text is not None and not isinstance(text, str):
            raise InvalidRecordError(
                f"the field {field!r} has type {type(text).__name__}, not str. "
                "Name a text field with --text-field, or choose another --task"
            )
        return None if text is None else encode_text(text)

    return RecordParser((field,), parse_text, str.encode, is_text=True)


def count_preceding_lines(file_range: FileRange) -> int:
    if file_range.start == 0:
        return 0
    if file_range.file.format == "parquet":
        return tables.count_preceding_rows(file_range)
    line_count, remaining_bytes = 1, file_range.start - 1
    with storage.open_input(file_range.file.location) as file:
        while remaining_bytes and (data := file.read(min(remaining_bytes, 8 << 20))):
            line_count += data.count(b"\n")
            remaining_bytes -= len(data)
    return line_count


def build_read_error(
    file_range: FileRange, line_index: int | None, cause: str, unit: str | None = None
) -> DistpackError:
    position = storage.redact_uri(file_range.file.location)
    if line_index is not None:
        unit = unit or ("row" if file_range.file.format in ("parquet", "arrow") else "line")
        position += f", {unit} {count_preceding_lines(file_range) + line_index + 1}"
    return DistpackError(f"{position}: {cause}.")


def read_blocks(
    file_range: FileRange,
    fields: tuple[str, ...],
    flat_text: bool = False,
    conditions: tuple[Condition, ...] = (),
) -> Iterator[Block]:
    """A table may omit the other fields of records that do not meet `conditions`."""
    file, line_index = file_range.file, None
    try:
        has_typed_fields = file.format in ("json", "parquet", "arrow")
        may_be_packed = "input_ids" in fields and has_typed_fields
        read_fields = (*fields, *PACKED_ROW_FIELDS) if may_be_packed else fields
        is_plain_key = fields[0] != ALL_FIELDS and "." not in fields[0] and not may_be_packed
        is_plain_key &= fields[0] not in (field.split(".")[0] for field in fields[1:])
        options: dict[str, Any] = {}
        if flat_text and has_typed_fields and is_plain_key:
            options["flat_text"] = True
        if conditions and file.format in ("parquet", "arrow"):
            options["conditions"] = conditions
        for block in _READERS[file.format](file_range, read_fields, **options):
            yield unpack_rows(block, fields.index("input_ids")) if may_be_packed else block
            line_index = block.next_line_index
    except InvalidFileError as error:
        if error.line_index is not None:
            line_index = error.line_index
        raise build_read_error(file_range, line_index, error.cause) from None
    except MemoryError:
        cause = "the file is corrupt, or has a batch too large for memory. Write the file again"
        raise build_read_error(file_range, line_index, cause) from None
    except READ_ERRORS as error:
        if isinstance(error, OSError) and error.errno:  # from the disk, and not from a parser
            with storage.convert_os_errors(file.location, "read"):
                raise
        cause = (
            f"the {file.compression or file.format} data is truncated or corrupt "
            f"({error!s:.200}). Copy the file again"
        )
        line_index = line_index or (0 if file.compression else None)
        raise build_read_error(file_range, line_index, cause) from None


class InputSplitReader:
    """Iterates over the batches of an input split. `read_stats` is complete after the last one.

    With `skip_bad`, rejected records are written to `rejects_directory`, if that is given.
    `on_filtered` receives a file range's index, and the indices of records that the filter removes.
    """

    def __init__(
        self,
        input_split: InputSplit,
        parser: RecordParser,
        skip_bad: bool,
        rejects_directory: str | None = None,
        on_filtered: Callable[[int, np.ndarray], None] | None = None,
    ) -> None:
        self._on_filtered = on_filtered
        self._removals = input_split.removals and read_removals(input_split.removals)
        self._input_split = input_split
        self._parser = parser
        self._skip_bad = skip_bad
        self._rejects_directory = rejects_directory
        self._reject_lines: list[str] = []
        self._read_fraction = 0.0  # of the current file range
        self.read_stats = ReadStats()
        self.decoded_bytes = 0  # of the blocks that were read so far

    def estimate_stored_bytes_read(self) -> float:
        """Estimate the input bytes, before decompression, of the batches yielded so far."""
        file_ranges = self._input_split.file_ranges
        sizes = [file_range.size for file_range in file_ranges] + [0]
        range_index = len(self.read_stats.record_counts)
        return sum(sizes[:range_index]) + self._read_fraction * sizes[range_index]

    def _parse_block(self, block: Block, range_index: int) -> Sequence[Any]:
        if isinstance(block.columns[0], TextArray):
            return block.columns[0]
        if self._parser.parse_fast:
            try:
                return list(map(self._parser.parse_fast, *block.columns))
            except TypeError, ValueError:
                pass
        items = []
        for index, values in enumerate(zip(*block.columns)):
            try:
                for value in values:
                    if isinstance(value, InvalidRecordError):
                        raise value
                items.append(self._parser.parse(*values))
            except InvalidRecordError as error:
                self._reject_record(error, block, index, range_index)
                items.append(None)
                self.read_stats.empty_count -= 1  # it is about to be counted as empty
        return items

    def _parse_and_collect(self, block: Block, keys: np.ndarray, range_index: int) -> Sequence[Any]:
        """Return the items of `block`, and pass its kept fields to the parser's collector."""
        if not (collector := self._parser.collector):
            return self._parse_block(block, range_index)
        file_range, count = self._input_split.file_ranges[range_index], len(self._parser.fields)
        items = self._parse_block(block._replace(columns=block.columns[:count]), range_index)
        try:
            errors = collector.add_records(keys, items, block.columns[count:], file_range.file)
        except MixedTypesError as error:
            line_index, unit = block.line_indices[error.index], block.position_unit
            raise build_read_error(file_range, line_index, error.cause, unit) from None
        for index, record_error in errors.items():
            self._reject_record(record_error, block, index, range_index)
        self.read_stats.empty_count -= len(errors)  # they are about to be counted as empty
        return [None if i in errors else item for i, item in enumerate(items)] if errors else items

    def _reject_record(
        self, error: InvalidRecordError, block: Block, index: int, range_index: int
    ) -> None:
        cause, record, line_index = (
            str(error),
            block.get_raw_record(index),
            block.line_indices[index],
        )
        if isinstance(error, MissingFieldError):
            parsed_record = parse_line(record) if isinstance(record, bytes) else record
            fields = list_field_names(parsed_record) if isinstance(parsed_record, dict) else []
            cause = format_missing_field_message(error.field, fields, error.remedy)
        if not self._skip_bad:
            remedy = "" if isinstance(error, MissingFieldError) else ", or pass --skip-bad"
            file_range = self._input_split.file_ranges[range_index]
            raise build_read_error(
                file_range, line_index, cause + remedy, block.position_unit
            ) from None
        if isinstance(record, bytes):
            record = record.decode(errors="backslashreplace").rstrip("\r\n")
        else:
            record = json.dumps(record, default=str)
        self._reject_lines.append(json.dumps([range_index, line_index, cause, record]) + "\n")
        self.read_stats.rejected_count += 1

    def _iter_blocks(self, range_index: int) -> Iterator[Block]:
        """The columns of the parser's fields are followed by one for each condition."""
        flat_text = self._parser.is_text and self._parser.parse_fast is not None
        file_range, conditions = (
            self._input_split.file_ranges[range_index],
            self._input_split.conditions,
        )
        fields = (*self._parser.all_fields, *(condition.field for condition in conditions))
        with detect_changes(file_range.file):
            for block in read_blocks(file_range, fields, flat_text, conditions):
                raise_if_cancelled()
                yield block

    def _apply_filter(self, block: Block, range_index: int, first_index: int) -> np.ndarray:
        """Return the mask of the records that meet the conditions, and reject invalid ones."""
        conditions = self._input_split.conditions
        has_cells = self._input_split.file_ranges[range_index].file.format in ("csv", "tsv")
        is_kept, errors = evaluate_conditions(
            conditions, block.columns[-len(conditions) :], has_cells
        )
        for index in sorted(errors):
            self._reject_record(errors[index], block, index, range_index)
        filtered_indices = np.setdiff1d(
            np.flatnonzero(~is_kept), np.fromiter(errors, np.int64), True
        )
        self.read_stats.add_removed_count("filtered_records", len(filtered_indices))
        if self._on_filtered and len(filtered_indices):
            self._on_filtered(range_index, first_index + filtered_indices)
        return is_kept

    def _select_records(
        self, block: Block, range_index: int, first_index: int
    ) -> tuple[Block, np.ndarray]:
        """Return the records that are neither filtered nor removed, and their keys."""
        keys = build_record_keys(range_index, first_index + np.arange(len(block.columns[0])))
        is_kept = np.ones(len(keys), bool)
        if self._input_split.conditions:
            is_kept = self._apply_filter(block, range_index, first_index)
            block = block._replace(columns=block.columns[: len(self._parser.all_fields)])
        if self._removals and len(keys):
            removed_keys, cause_indices = self._removals
            start, end = np.searchsorted(removed_keys, [keys[0], keys[-1] + 1])
            is_kept[removed_keys[start:end] - keys[0]] = False
            for cause, count in zip(REMOVAL_CAUSES, np.bincount(cause_indices[start:end]).tolist()):
                self.read_stats.add_removed_count(cause, count)
        return (block, keys) if is_kept.all() else (select_records(block, is_kept), keys[is_kept])

    def iter_sized_batches(self) -> Iterator[tuple[RecordBatch, int]]:
        """Yield each batch with the decoded size of its blocks."""
        previous_bytes = 0
        for batch in self:
            yield batch, self.decoded_bytes - previous_bytes
            previous_bytes = self.decoded_bytes

    def __iter__(self) -> Iterator[RecordBatch]:
        stats, batch_bytes = self.read_stats, 0
        item_lists: list[Sequence[Any]] = []
        key_arrays: list[np.ndarray] = []
        for range_index in range(len(self._input_split.file_ranges)):
            record_count = line_count = 0
            for block in self._iter_blocks(range_index):
                selected_block, keys = self._select_records(block, range_index, record_count)
                block_items = self._parse_and_collect(selected_block, keys, range_index)
                record_count += len(block.columns[0])
                line_count = block.next_line_index
                items, non_empty_keys = remove_empty_items(block_items, keys)
                stats.empty_count += len(block_items) - len(items)
                if items:
                    item_lists.append(items)
                    key_arrays.append(non_empty_keys)
                batch_bytes += block.byte_count
                self.decoded_bytes += block.byte_count
                self._read_fraction = block.read_fraction
                if item_lists and batch_bytes >= BLOCK_BYTES * 3 // 4:
                    yield build_record_batch(item_lists, key_arrays)
                    item_lists, key_arrays, batch_bytes = [], [], 0
            stats.record_counts.append(record_count)
            stats.line_counts.append(line_count)
        if item_lists:
            yield build_record_batch(item_lists, key_arrays)
        if self._reject_lines and self._rejects_directory:
            data = "".join(self._reject_lines).encode()
            stats.rejects_file = write_small_file(self._rejects_directory, ".rejects", data)


def read_first_record(input_split: InputSplit, fields: tuple[str, ...]) -> tuple[Any, ...]:
    """Return the values of `fields` in the first record, or `()` if it cannot be read."""
    try:
        for block in read_blocks(input_split.file_ranges[0], fields):
            for values in zip(*block.columns):
                return values
    except StorageError:
        raise
    except DistpackError:
        pass
    return ()
