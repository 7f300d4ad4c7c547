"""Divides rows that are already packed into their sequences, which `seq_lengths` describes."""

from itertools import accumulate, pairwise, repeat
from typing import Any

from distpack.corpus.blocks import MISSING, Block
from distpack.errors import InvalidRecordError

PACKED_ROW_FIELDS = ("seq_lengths", "branch_ids", "seq_padding")


def _find_row_error(
    token_count: int, lengths: Any, branch_ids: Any, padding: Any
) -> InvalidRecordError | None:
    if isinstance(branch_ids, list):
        return InvalidRecordError(
            "the row has packed preference records (branch_ids), which cannot be packed again. "
            "Pack the original records"
        )
    is_valid = isinstance(lengths, list) and all(type(n) is int and n >= 0 for n in lengths)
    if not is_valid or sum(lengths) != token_count:
        return InvalidRecordError(
            f"seq_lengths must be a list of integers that sum to the length of input_ids, "
            f"{token_count:,}. Fix it"
        )
    if isinstance(padding, list) and (
        len(padding) != len(lengths)
        or not all(type(n) is int and 0 <= n <= length for n, length in zip(padding, lengths))
    ):
        return InvalidRecordError("seq_padding must have a token count for each sequence. Fix it")
    return None


def unpack_rows(block: Block, ids_column_index: int) -> Block:
    """Return one record for each sequence. The last columns of `block` are `PACKED_ROW_FIELDS`."""
    *columns, length_lists, _, _ = block.columns
    if all(lengths is MISSING or lengths is None for lengths in length_lists):
        return block._replace(columns=columns)
    records: list[Any] = []
    row_indices: list[int] = []
    for row_index, (*values, lengths, branch_ids, padding) in enumerate(zip(*block.columns)):
        ids = values[ids_column_index]
        if lengths is MISSING or lengths is None or not isinstance(ids, list):
            records.append(values)
        elif error := _find_row_error(len(ids), lengths, branch_ids, padding):
            records.append([error] * len(values))
        else:
            # A list of another length is passed on whole, so that the parser reports it.
            is_per_token = [isinstance(value, list) and len(value) == len(ids) for value in values]
            records += [
                [
                    value[start : end - padding_count] if is_cut else value
                    for value, is_cut in zip(values, is_per_token)
                ]
                for (start, end), padding_count in zip(
                    pairwise(accumulate(lengths or [0], initial=0)),
                    padding if padding and isinstance(padding, list) else repeat(0),
                )
            ]
        row_indices += [row_index] * (len(records) - len(row_indices))
    return block._replace(
        columns=list(map(list, zip(*records))),
        line_indices=[block.line_indices[row_index] for row_index in row_indices],
        get_raw_record=lambda index: block.get_raw_record(row_indices[index]),
    )
