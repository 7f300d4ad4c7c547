"""Reads scratch and cache files, and raises `CorruptFileError` unless they are as written."""

from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import pyarrow as pa
import xxhash

from distpack import storage
from distpack.errors import CorruptFileError, StorageError


@contextmanager
def _report_missing_file(location: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        if storage.get_file_type(location) is None:
            raise CorruptFileError(location, "it is missing") from None
        raise


def open_local_file(location: str) -> BinaryIO:
    with _report_missing_file(location), storage.convert_os_errors(location, "read"):
        return open(location, "rb", buffering=0)


def read_range(
    location: str, start: int = 0, size: int | None = None, mapped: bool = False
) -> pa.Buffer:
    """Return a byte range. Pass it to `verify_checksum` before interpreting it.

    A `mapped` range shows later changes to the file, so verify that after its use instead.
    """
    with _report_missing_file(location):
        data = storage.read_buffer(location, start, size, mapped)
    if size is not None and data.size != size:
        raise CorruptFileError(location, "it is truncated")
    return data


def verify_checksum(location: str, data: Buffer, expected_checksum: str) -> None:
    if xxhash.xxh3_128_hexdigest(data) != expected_checksum:
        raise CorruptFileError(location, "checksum mismatch")


def write_small_file(directory: str, suffix: str, data: bytes) -> str:
    """Write a file that is read whole, and return its unique name, which contains its checksum."""
    name = f"{storage.generate_unique_name()}-{xxhash.xxh3_128_hexdigest(data)}{suffix}"
    storage.write_bytes(storage.join_location(directory, name), data)
    return name


def read_small_file(directory: str, name: str) -> bytes:
    location = storage.join_location(directory, name)
    data = read_range(location).to_pybytes()
    if checksum := name.partition("-")[2].partition(".")[0]:  # release 0.1.0 wrote none
        verify_checksum(location, data, checksum)
    return data
