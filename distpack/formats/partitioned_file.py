"""Intermediate files whose partitions can be read independently.

Each partition is an Arrow IPC stream of one batch followed by its XXH3-128 checksum, or zero bytes
if it has no rows. The byte offsets are stored in task commits, so a read is one range request.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import pyarrow as pa

from distpack import storage
from distpack.errors import CorruptFileError
from distpack.formats.intermediate_file import read_range, verify_checksum

_CHECKSUM_BYTES = 16
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def write_partitions(directory: str, batches: Iterable[pa.RecordBatch]) -> tuple[str, list[int]]:
    """Write one partition per batch. Return the file name and the partitions' byte offsets."""
    name, offsets = f"{storage.generate_unique_name()}.arrows", [0]
    with storage.open_output(storage.join_location(directory, name)) as output:
        for batch in batches:
            if len(batch):
                partition = storage.OutputStream(output, checksummed=True)
                with pa.ipc.new_stream(partition, batch.schema) as writer:
                    writer.write_batch(batch)
                output.write(bytes.fromhex(partition.checksum))
            offsets.append(output.size)
    return name, offsets


def _decode_partition(location: str, data: pa.Buffer) -> pa.RecordBatch:
    trailer = data[-_CHECKSUM_BYTES:].to_pybytes()
    if not trailer.endswith(_END_OF_STREAM):
        verify_checksum(location, data[:-_CHECKSUM_BYTES], trailer.hex())
        return pa.ipc.open_stream(data).read_next_batch()
    try:  # release 0.1.0 wrote no checksum, so only the structure can be checked
        batch = pa.ipc.open_stream(data).read_next_batch()
        batch.validate(full=True)
    except (pa.ArrowException, OSError, StopIteration) as error:
        raise CorruptFileError(location, str(error)) from None
    return batch


def read_partitions(directory: str, name: str, offsets: Sequence[int]) -> list[pa.RecordBatch]:
    """Return the non-empty partitions between consecutive `offsets`."""
    location, base_offset = storage.join_location(directory, name), int(offsets[0])
    if offsets[-1] == base_offset:
        return []
    data = read_range(location, base_offset, int(offsets[-1]) - base_offset)
    return [
        _decode_partition(location, data[start - base_offset : end - base_offset])
        for start, end in pairwise(map(int, offsets))
        if end > start
    ]
