"""Searches a sample of a source for a field that a setting names."""

from collections.abc import Iterator

from distpack.corpus.blocks import ALL_FIELDS, MISSING, list_field_names
from distpack.corpus.conditions import Condition
from distpack.corpus.input_splits import InputSplit
from distpack.corpus.reader import read_blocks, read_first_record
from distpack.corpus.sampling import sample_evenly
from distpack.errors import InvalidRecordError

_SEARCHED_SPLIT_COUNT = 4  # besides the first


def iter_block_matches(
    input_splits: list[InputSplit],
    parsed_fields: tuple[str, ...],
    field: str,
    conditions: tuple[Condition, ...] = (),
) -> Iterator[bool]:
    """Yield whether each block of a sample of one source's `input_splits` has `field`."""
    sample = sample_evenly(input_splits[1:], _SEARCHED_SPLIT_COUNT)
    for input_split in (input_splits[0], *(input_split for input_split, _ in sample)):
        for file_range in input_split.file_ranges:
            if file_range.file.format == "text":
                continue
            for block in read_blocks(file_range, (*parsed_fields, field), conditions=conditions):
                yield any(
                    value is not MISSING and not isinstance(value, InvalidRecordError)
                    for value in block.columns[-1]
                )


def list_available_fields(
    input_splits: list[InputSplit], parsed_fields: tuple[str, ...]
) -> list[str]:
    """Return the field names of the first record of a source."""
    record, *_ = read_first_record(input_splits[0], (ALL_FIELDS, *parsed_fields)) or [None]
    return list_field_names(record) if isinstance(record, dict) else []
