"""Carries the kept fields from the chunks to the per-sequence columns of the shards."""

import numpy as np
import pyarrow as pa

from distpack.errors import DistpackError
from distpack.formats.chunks import read_fields
from distpack.formats.field_arrays import concatenate_fields
from distpack.formats.field_types import (
    FIELD_COLUMN_PREFIX,
    FieldType,
    TypeConflictError,
    find_common_type,
)
from distpack.kernels.ragged import numpy_to_arrow
from distpack.stages.encode import EncodedCorpus
from distpack.stages.pack.partitions import DocumentPartition, PackContext


def resolve_field_types(encoded: EncodedCorpus) -> dict[str, FieldType]:
    """Return the type of each kept field over all chunks, so that all shards have one schema."""
    field_types: dict[str, FieldType] = {}
    for input_split, commit in zip(encoded.input_splits, encoded.task_commits):
        for chunk_fields in filter(None, (chunk.fields for chunk in commit.chunks)):
            for field, item in chunk_fields.types.items():
                try:
                    field_types[field] = find_common_type(field_types.get(field, item), item)
                except TypeConflictError as error:
                    ranges = input_split.file_ranges
                    names = dict.fromkeys([ranges[0].file.name, ranges[-1].file.name])
                    raise DistpackError(
                        f"In {' to '.join(names)}, {error.format_cause(field)}."
                    ) from None
    return field_types


def read_group_fields(context: PackContext, partition: DocumentPartition) -> pa.StructArray | None:
    """Return the kept fields of every document of the partition's chunk group, if there are any."""
    if not context.field_types:
        return None
    directory = context.select_source(partition.source_index).chunk_directory
    parts = [read_fields(directory, ref.chunk) for ref in partition.chunk_refs]
    return concatenate_fields(parts, context.field_types)


def build_field_columns(values: pa.StructArray, row_offsets: np.ndarray) -> dict[str, pa.Array]:
    """Return one list column for each field. `values` has one item for each sequence."""
    offsets = numpy_to_arrow(row_offsets.astype(np.int32))
    return {
        FIELD_COLUMN_PREFIX + field.name: pa.ListArray.from_arrays(offsets, values.field(index))
        for index, field in enumerate(values.type)
    }
