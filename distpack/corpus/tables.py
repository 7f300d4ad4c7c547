"""Reads the requested columns of Parquet and Arrow files."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from distpack import storage
from distpack.corpus.arrow_values import (
    convert_to_list,
    decode_dictionary,
    find_max_dictionary_value_bytes,
    measure_decoded_bytes,
)
from distpack.corpus.blocks import (
    ALL_FIELDS,
    BLOCK_BYTES,
    FLAT_TEXT_BLOCK_FACTOR,
    MISSING,
    MISSING_FIELD_REMEDY,
    READ_ERRORS,
    Block,
    InvalidFileError,
    add_read_fractions,
    format_missing_field_message,
    get_field,
    open_stream,
)
from distpack.corpus.conditions import Condition, evaluate_conditions
from distpack.corpus.flat_text import extract_arrow_texts
from distpack.corpus.input_splits import FileRange, InputFile
from distpack.errors import InvalidRecordError

_BATCH_BYTES = 4 << 20
_MAX_BATCH_BYTES = 64 << 20
_MAX_BATCH_ROWS = 8192


class RowGroup(NamedTuple):
    """A Parquet row group, with estimates of its byte offsets in the file."""

    row_count: int
    start: int
    midpoint: int  # a row group is read with the file range that contains this offset
    end: int


def _find_columns(
    schema: pa.Schema, fields: tuple[str, ...], remedy: str = MISSING_FIELD_REMEDY
) -> list[str | None]:
    """Return the name of the top-level column that contains each field, or None for no column."""
    column_names = [
        next((name for name in (field, field.split(".")[0]) if name in schema.names), None)
        for field in fields
    ]
    if not any(column_names):
        nested_names = [
            f"{column.name}.{child.name}"
            for column in schema
            if pa.types.is_struct(column.type)
            for child in column.type
        ]
        available_fields = [*schema.names, *nested_names]
        raise InvalidFileError(format_missing_field_message(fields[0], available_fields, remedy))
    return column_names


def _read_field(
    batch: pa.RecordBatch, column_name: str | None, field: str, flat_text: bool
) -> Sequence[Any]:
    if column_name not in batch.schema.names:
        return [MISSING] * len(batch)
    if flat_text and (texts := extract_arrow_texts(batch[column_name])):
        return texts
    values = convert_to_list(batch[column_name])
    if column_name == field:
        return values
    return [
        value if isinstance(value, InvalidRecordError) else get_field({column_name: value}, field)
        for value in values
    ]


def _read_compared_field(batch: pa.RecordBatch, column_name: Any, field: str) -> Sequence[Any]:
    """Like `_read_field`, but convert only the field itself, and a float to the number it shows."""
    array = batch[column_name]
    for key in field.split(".")[1:] if column_name != field else ():
        if not pa.types.is_struct(array.type) or array.type.get_field_index(key) < 0:
            return _read_field(batch, column_name, field, flat_text=False)
        array = array.flatten()[array.type.get_field_index(key)]
    if array.type == pa.float32():  # 0.9 would otherwise be 0.89999998
        array = array.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_timestamp(array.type):  # Python has no nanoseconds
        array = array.cast(pa.timestamp("us", array.type.tz and "UTC"), safe=False)
    return convert_to_list(array)


def _find_compared_columns(schema: pa.Schema, conditions: tuple[Condition, ...]) -> list[Any]:
    return [_find_columns(schema, (item.field,), "Correct --filter")[0] for item in conditions]


def _is_filtered_out(batch: pa.RecordBatch, conditions: tuple[Condition, ...]) -> bool:
    columns = [
        _read_compared_field(batch, column_name, condition.field)
        for column_name, condition in zip(
            _find_compared_columns(batch.schema, conditions), conditions
        )
    ]
    is_kept, errors = evaluate_conditions(conditions, columns)
    return not errors and not is_kept.any()


def _get_raw_record(batch: pa.RecordBatch, row_index: int) -> dict[str, Any]:
    return {
        name: convert_to_list(batch[name][row_index : row_index + 1])[0]
        for name in batch.schema.names
    }


def _iter_slices(batch: pa.RecordBatch, block_bytes: int) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Yield slices of about `block_bytes` when decoded, or of one row, each with that size."""
    byte_count = sum(map(measure_decoded_bytes, batch.columns))
    if len(batch) == 1 or len(batch) > 0 and byte_count <= 2 * block_bytes:
        yield batch, byte_count
        return
    if byte_count <= 4 * _BATCH_BYTES:  # otherwise every slice would measure the whole dictionary
        batch = pa.record_batch(list(map(decode_dictionary, batch.columns)), batch.schema.names)
    slice_length = max(len(batch) * block_bytes // max(byte_count, 1), 1)
    for offset in range(0, len(batch), slice_length):
        yield from _iter_slices(batch.slice(offset, slice_length), block_bytes)


def _iter_blocks(
    batches: Iterator[pa.RecordBatch],
    schema: pa.Schema,
    fields: tuple[str, ...],
    flat_text: bool,
    conditions: tuple[Condition, ...],
) -> Iterator[Block]:
    _find_compared_columns(schema, conditions)
    column_names, start_row = _find_columns(schema, fields), 0
    compared_fields = {condition.field for condition in conditions}

    def read_column(batch: pa.RecordBatch, index: int) -> Sequence[Any]:
        column_name, field = column_names[index], fields[index]
        if field == ALL_FIELDS:
            return [dict.fromkeys(schema.names, True)] * len(batch)
        if field in compared_fields:
            return _read_compared_field(batch, column_name, field)
        return _read_field(batch, column_name, field, flat_text and index == 0)

    for batch in batches:
        batch = batch.select([n for n in dict.fromkeys(column_names) if n in batch.schema.names])
        block_bytes = BLOCK_BYTES * (FLAT_TEXT_BLOCK_FACTOR if flat_text and start_row else 1)
        for block_batch, byte_count in _iter_slices(batch, block_bytes):
            columns = [read_column(block_batch, index) for index in range(len(fields))]
            end_row = start_row + len(block_batch)
            row_indices = range(start_row, end_row)
            get_raw_record = partial(_get_raw_record, block_batch)
            yield Block(columns, row_indices, end_row, byte_count, get_raw_record)
            start_row = end_row


def _list_row_groups(metadata: Any, file_size: int) -> list[RowGroup]:
    """The column metadata has exact offsets, but reading it from a corrupt file aborts Python."""
    groups = [metadata.row_group(group_index) for group_index in range(metadata.num_row_groups)]
    sizes = [max(group.total_byte_size, 1) for group in groups]
    row_groups, offset, total_size = [], 0, sum(sizes)
    for group, size in zip(groups, sizes):
        offsets = ((offset + part) * file_size // total_size for part in (0, size // 2, size))
        row_groups.append(RowGroup(group.num_rows, *offsets))
        offset += size
    return row_groups


def read_row_groups(file: InputFile) -> list[RowGroup]:
    from pyarrow import parquet

    with storage.open_input(file.location) as stream:
        return _list_row_groups(parquet.read_metadata(stream), file.size)


def count_preceding_rows(file_range: FileRange) -> int:
    groups = read_row_groups(file_range.file)
    return sum(group.row_count for group in groups if group.midpoint < file_range.start)


def read_schema_or_none(file: InputFile) -> pa.Schema | None:
    """Return the schema of a table, or None if it is corrupt, which its reader then reports."""
    from pyarrow import parquet

    try:
        if file.format == "parquet":
            with storage.open_input(file.location) as stream:
                return parquet.ParquetFile(stream).schema_arrow
        with open_stream(file) as (stream, _):
            open_table = pa.ipc.open_file if _is_ipc_file(stream) else pa.ipc.open_stream
            return open_table(stream).schema
    except (*READ_ERRORS, InvalidFileError, MemoryError):
        return None


def _is_small_row_group(group: Any) -> bool:
    return group.num_rows <= _MAX_BATCH_ROWS and group.total_byte_size <= 4 * _BATCH_BYTES


def _choose_batch_size(dictionary_reader: Any, group_index: int, column_names: list[str]) -> int:
    """Return a row count that bounds the decoded size of the batches of a row group.

    The metadata has only the encoded size, in which a dictionary value counts once however often
    it occurs. Reading one row without decoding its values loads the dictionary, to measure them.
    """
    group = dictionary_reader.metadata.row_group(group_index)
    group_bytes = max(group.total_byte_size, 1)
    batch_size = min(group.num_rows * _BATCH_BYTES // group_bytes, group.num_rows, _MAX_BATCH_ROWS)
    if batch_size * group_bytes > _MAX_BATCH_BYTES:
        rows = dictionary_reader.iter_batches(1, [group_index], column_names, use_threads=False)
        for row in islice(rows, 1):
            row_bytes = sum(
                max(measure_decoded_bytes(column), find_max_dictionary_value_bytes(column))
                for column in row.columns
            )
            batch_size = min(batch_size, _MAX_BATCH_BYTES // max(row_bytes, 1))
    return max(batch_size, 1)


def read_parquet(
    file_range: FileRange,
    fields: tuple[str, ...],
    flat_text: bool = False,
    conditions: tuple[Condition, ...] = (),
) -> Iterator[Block]:
    from pyarrow import parquet

    # Only check the magic bytes. Parquet compresses internally, even if the name ends in .gz.
    with open_stream(file_range.file._replace(compression=None)):
        pass
    with storage.open_input(file_range.file.location) as file:
        open_reader = partial(
            parquet.ParquetFile, file, pre_buffer=False, page_checksum_verification=True
        )
        reader = open_reader(buffer_size=4 << 20)
        schema, metadata = reader.schema_arrow, reader.metadata
        dictionary_reader = open_reader(
            metadata=metadata, buffer_size=64 << 10, read_dictionary=range(metadata.num_columns)
        )
        compared_names = list(dict.fromkeys(_find_compared_columns(schema, conditions)))
        column_names = list(dict.fromkeys(filter(None, _find_columns(schema, fields))))
        row_counts_by_group = {
            group_index: group.row_count
            for group_index, group in enumerate(_list_row_groups(metadata, file_range.file.size))
            if group.row_count and file_range.start <= group.midpoint < file_range.end
        }

        has_flat_columns = not any(
            column.type.num_fields for column in schema if column.name in column_names
        )

        def read_group(group_index: int, names: list[str]) -> Iterable[pa.RecordBatch]:
            if has_flat_columns and _is_small_row_group(metadata.row_group(group_index)):
                # Cheaper than measuring it first: `_iter_slices` decodes it piecewise.
                return dictionary_reader.read_row_group(group_index, names, False).to_batches()
            batch_size = _choose_batch_size(dictionary_reader, group_index, names)
            return reader.iter_batches(batch_size, [group_index], names, use_threads=False)

        def iter_batches() -> Iterator[pa.RecordBatch]:
            for group_index in row_counts_by_group:
                # The other columns of a row group are not read unless the filter keeps a row.
                is_skipped = conditions and all(
                    _is_filtered_out(batch, conditions)
                    for batch in read_group(group_index, compared_names)
                )
                yield from read_group(group_index, compared_names if is_skipped else column_names)

        total_row_count = sum(row_counts_by_group.values())
        for block in _iter_blocks(iter_batches(), schema, fields, flat_text, conditions):
            yield block._replace(read_fraction=block.next_line_index / total_row_count)


def _validate_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Validate each batch: IPC readers do not check offsets, and invalid ones crash the process."""
    for batch in batches:
        batch.validate(full=True)
        yield batch


def _is_ipc_file(stream: Any) -> bool:
    return stream.peek(6).startswith(b"ARROW1")


def read_arrow(
    file_range: FileRange,
    fields: tuple[str, ...],
    flat_text: bool = False,
    conditions: tuple[Condition, ...] = (),
) -> Iterator[Block]:
    with open_stream(file_range.file) as (stream, get_stored_offset):
        if _is_ipc_file(stream):
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
            blocks = _iter_blocks(
                _validate_batches(batches), reader.schema, fields, flat_text, conditions
            )
            yield from add_read_fractions(blocks, file_range, get_stored_offset)
            return
        reader = pa.ipc.open_stream(stream)
        blocks = _iter_blocks(
            _validate_batches(reader), reader.schema, fields, flat_text, conditions
        )
        yield from add_read_fractions(blocks, file_range, get_stored_offset)
        # A stream that was truncated between batches reads as a valid, shorter one.
        stream.seek(stream.tell() - 8)
        if stream.read(8) not in (b"\xff\xff\xff\xff\0\0\0\0", bytes(8)):
            raise EOFError("the end-of-stream indicator is missing")
