"""Attributes a failure to encode a batch to the record that caused it.

An encoder checks distinct words rather than records, so that valid input costs nothing extra. After
a failure the input split is read again with this parser, and the reader reports the record's file
and line, or rejects it under `skip_bad`.
"""

from typing import Any

import numpy as np

from distpack.corpus.input_splits import InputSplit
from distpack.corpus.reader import RecordBatch, RecordParser, build_read_error
from distpack.encoding.record_encoders import RecordEncoder
from distpack.errors import DistpackError, InvalidRecordError
from distpack.kernels.text_array import TextArray


def build_checking_parser(parser: RecordParser, encoder: RecordEncoder) -> RecordParser:
    """Return a parser that raises `InvalidRecordError` for a record that `encoder` refuses."""
    indices = np.zeros(1, np.int64)

    def parse_and_encode(*values: Any) -> Any:
        if item := parser.parse(*values):
            encoder.encode(RecordBatch([item], indices, indices))
        return item

    return parser._replace(parse=parse_and_encode, parse_fast=None)


def locate_oversized_text(
    input_split: InputSplit, batch: RecordBatch, error: InvalidRecordError
) -> DistpackError:
    """Add its record to the `error` of a size limit, which only the longest text can reach."""
    index = TextArray.from_texts(batch.items).lengths.argmax()
    file_range = input_split.file_ranges[batch.file_range_indices[index]]
    return build_read_error(file_range, int(batch.record_indices[index]), str(error), "record")
