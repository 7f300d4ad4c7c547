"""Identifies the content of an input file, at three costs.

- The signature has the size, the modification time and, on a file system, a hash of both ends. It
  survives `cp -p`, and is part of the job's fingerprint.
- The version adds what the store changes on every write: the change time, ETag or generation. It
  costs one request, and is compared before each commit.
- The content hash covers every byte. It decides when the version differs.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import batched

import xxhash

from distpack import storage
from distpack.corpus.input_splits import InputFile
from distpack.errors import DistpackError, StorageError

SIGNATURE_EDGE_BYTES = 4096
HASH_SEGMENT_BYTES = 128 << 20  # part of the definition of the content hash
_THREAD_COUNT = 32


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Apply a function that waits for storage to each item, on threads. Keeps the order."""
    if len(items) < 2:
        return list(map(function, items))
    batches = batched(items, len(items) // (8 * _THREAD_COUNT) + 1, strict=False)
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        result_lists = pool.map(lambda batch: list(map(function, batch)), batches)
        return [result for results in result_lists for result in results]


def is_on_hub(location: str) -> bool:
    return location.startswith("hf://")


def format_version(entry: storage.FileEntry) -> str:
    """The inode is omitted, because the nodes of a cluster may number it differently."""
    return f"{entry.size} {entry.version.rpartition(' ')[2] or entry.modified_ns}"


def read_version(location: str) -> str:
    if is_on_hub(location):
        from distpack.storage.hub import read_entry

        with storage.convert_os_errors(location, "access"):
            return format_version(read_entry(location))
    if storage.is_local(location):
        with suppress(OSError):  # `stat_file` is slower, but retries and reports errors
            status = os.stat(location)
            return f"{status.st_size} {status.st_ctime_ns}"
    if entry := storage.stat_file(location):
        return format_version(entry)
    raise StorageError(
        f"{storage.redact_uri(location)} was deleted while the job was running. Restore it, and "
        "run the job again."
    )


def get_version_size(version: str) -> int:
    return int(version.split()[0])


def get_change_time_ns(file: InputFile) -> int:
    """Return when the file was last written, by a clock that programs cannot set."""
    is_local = storage.is_local(file.location)
    return int((file.version if is_local else file.signature).split()[1])


@storage.retry_transient_errors
def read_edges(entry: storage.FileEntry) -> bytes:
    """Return the first and last bytes of a local file, and nothing for a remote one."""
    if not storage.is_local(entry.location):
        return b""
    with (
        storage.convert_os_errors(entry.location, "read"),
        open(entry.location, "rb", buffering=0) as file,
    ):
        tail_offset = max(entry.size - SIGNATURE_EDGE_BYTES, 0)
        head = file.read(SIGNATURE_EDGE_BYTES)
        return head + os.pread(file.fileno(), SIGNATURE_EDGE_BYTES, tail_offset)


def compute_signature(entry: storage.FileEntry, edges: bytes, version: str) -> str:
    if is_on_hub(entry.location):  # it lists no modification times
        edges = version.encode()
    return f"{entry.size} {entry.modified_ns} {xxhash.xxh3_64_hexdigest(edges)}"


def list_segment_offsets(file: InputFile) -> range:
    return range(0, file.size, HASH_SEGMENT_BYTES)


@storage.retry_transient_errors
def hash_segment(location: str, offset: int) -> str:
    digest, remaining_bytes = xxhash.xxh3_128(), HASH_SEGMENT_BYTES
    block_bytes = 256 << 10 if storage.is_local(location) else 16 << 20
    with storage.convert_os_errors(location, "read"), storage.open_input(location) as file:
        file.seek(offset)
        while remaining_bytes and (block := file.read(min(block_bytes, remaining_bytes))):
            digest.update(block)
            remaining_bytes -= len(block)
    return digest.hexdigest()


def combine_segment_hashes(segment_hashes: Iterable[str]) -> str:
    return storage.compute_fingerprint(*segment_hashes)


@lru_cache(1024)
def has_listed_content(file: InputFile, version: str) -> bool:
    """Return whether the file at `version` has the bytes that it had when it was listed.

    Its version also differs after `chmod`, and on a node that has its own copy of it.
    """
    if version == file.version:
        return True
    if file.content_hash is None or get_version_size(version) != file.size:
        return False
    hashes = (hash_segment(file.location, offset) for offset in list_segment_offsets(file))
    return combine_segment_hashes(hashes) == file.content_hash


def build_changed_error(file: InputFile) -> DistpackError:
    return StorageError(
        f"{storage.redact_uri(file.location)} changed while the job was running. Nothing that was "
        "read after the change is kept. Wait until nothing writes to it, then run the job again."
    )


def check_unchanged(file: InputFile) -> str:
    """Return the current version of `file`, or raise if it may differ from the listed content."""
    version = read_version(file.location)
    if not has_listed_content(file, version):
        raise build_changed_error(file)
    return version


def check_files_unchanged(files: Sequence[InputFile]) -> None:
    map_concurrently(check_unchanged, files)


@contextmanager
def detect_changes(file: InputFile) -> Iterator[None]:
    """Raise unless `file` has its listed content throughout the block.

    A change takes precedence over a read error, which it may have caused.
    """
    if is_on_hub(file.location):  # its location names a commit
        yield
        return
    version = check_unchanged(file)
    try:
        yield
    except DistpackError:
        if read_version(file.location) == version:
            raise
        raise build_changed_error(file) from None
    if read_version(file.location) != version:
        raise build_changed_error(file)
