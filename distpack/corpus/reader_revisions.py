"""Finds the files from which release 0.1.0 may have read wrong records without an error.

Their revision is part of their input splits' keys, so the cache entries and the finished outputs
that it wrote for them are not reused. All other files keep their keys.
"""

import pyarrow as pa

from distpack.corpus.arrow_values import iter_nested_types
from distpack.corpus.input_splits import InputFile
from distpack.corpus.tables import read_schema_or_none


def _is_table_affected(file: InputFile) -> bool:
    schema = read_schema_or_none(file) or pa.schema([])
    return "seq_lengths" in schema.names or any(
        isinstance(data_type, pa.JsonType | pa.MapType)
        for column in schema
        for data_type in iter_nested_types(column.type)
    )


def get_reader_revision(file: InputFile, edges: bytes, text_field: str) -> int:
    """Return 1 for an affected file, else 0. `edges` are its first and last bytes, if known."""
    if file.compression in ("xz", "bz2") or file.format == "tsv":
        return 1
    if file.format == "csv":  # a header in the first line was always found
        names = edges.partition(b"\n")[0].replace(b'"', b"").strip().split(b",")
        return int(text_field.encode(errors="replace") not in names)
    if file.format == "json":
        return int(b'"seq_lengths"' in edges)
    return int(file.format != "text" and _is_table_affected(file))
