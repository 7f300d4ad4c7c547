"""Reads many small byte ranges of one file."""

from concurrent.futures import ThreadPoolExecutor

from distpack.storage.file_systems import access_location, retry_transient_errors
from distpack.storage.locations import is_local

_REMOTE_READ_THREADS = 32


@retry_transient_errors
def read_ranges(location: str, ranges: list[tuple[int, int]]) -> list[bytes]:
    """Return each `(start, size)` range, cut at the end of the file. Requests are concurrent."""
    with (
        access_location(location, "read") as (file_system, path),
        file_system.open_input_file(path) as file,
    ):
        file_size = file.size()

        def read_range(byte_range: tuple[int, int]) -> bytes:
            start, size = byte_range
            return file.read_at(min(size, file_size - start), start) if start < file_size else b""

        if is_local(location):
            return list(map(read_range, ranges))
        with ThreadPoolExecutor(_REMOTE_READ_THREADS) as pool:
            return list(pool.map(read_range, ranges))
