"""File operations on locations.

No write is atomic: a file is valid only after a task commit or the manifest lists it.
"""

import io
import os
import shutil
import uuid
from collections.abc import Buffer, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import xxhash
from pyarrow import fs

from distpack.storage.file_systems import (
    access_location,
    convert_os_errors,
    resolve_location,
    retry_transient_errors,
)
from distpack.storage.locations import (
    get_parent,
    get_path,
    is_local,
    join_location,
    replace_path,
)


class FileEntry(NamedTuple):
    """`version` changes with every write, even one that keeps the size and modification time.

    On a disk it is the inode and the change time. In object storage it is the ETag or generation,
    which `stat_file` returns but a listing does not. It is empty if the store offers none.
    """

    location: str
    size: int
    modified_ns: int
    version: str = ""


@retry_transient_errors
def get_file_type(location: str) -> Literal["file", "directory"] | None:
    with access_location(location, "access") as (file_system, path):
        file_type = file_system.get_file_info(path).type
    if file_type == fs.FileType.NotFound:
        return None
    return "directory" if file_type == fs.FileType.Directory else "file"


def _get_disk_version(path: str) -> str:
    with suppress(FileNotFoundError):
        status = os.stat(path)
        return f"{status.st_ino} {status.st_ctime_ns}"
    return ""


@retry_transient_errors
def stat_file(location: str) -> FileEntry | None:
    """Return the current entry of a file, or None if it is absent.

    An object store may report `modified_ns` less precisely here than in a listing.
    """
    with access_location(location, "access") as (file_system, path):
        info = file_system.get_file_info(path)
        if info.type != fs.FileType.File:
            return None
        if is_local(location):
            version = _get_disk_version(path)
        else:
            with file_system.open_input_file(path) as file:
                metadata = file.metadata()
            version = (metadata.get("ETag") or metadata.get("generation") or b"").decode()
    return FileEntry(location, info.size, info.mtime_ns or 0, version)


@retry_transient_errors
def _list_file_infos(location: str, recursive: bool) -> list[fs.FileInfo]:
    with access_location(location, "list") as (file_system, path):
        infos = [file_system.get_file_info(path)]
        if infos[0].type == fs.FileType.NotFound:
            return []
        if infos[0].type == fs.FileType.Directory:
            infos = file_system.get_file_info(fs.FileSelector(path, True, recursive))
    # List a dangling symlink too, so that reading it fails and its data is not silently omitted.
    return [info for info in infos if info.type in (fs.FileType.File, fs.FileType.NotFound)]


def list_files(location: str, recursive: bool = True) -> list[FileEntry]:
    """Return the file at `location`, the files under it sorted by path, or `[]` if it is absent."""
    infos = sorted(_list_file_infos(location, recursive), key=lambda info: info.path)
    with access_location(location, "list") as (_, root):
        return [
            FileEntry(
                replace_path(location, get_path(location) + info.path.removeprefix(root)),
                info.size or 0,
                info.mtime_ns or 0,
                _get_disk_version(info.path) if is_local(location) else "",
            )
            for info in infos
        ]


def list_file_sizes(directory: str) -> dict[str, int]:
    """Return the size of each file directly in `directory`, by file name."""
    return {info.base_name: info.size or 0 for info in _list_file_infos(directory, False)}


@retry_transient_errors
def list_directories(directory: str) -> list[str]:
    """Return the locations of the directories directly in `directory`."""
    with access_location(directory, "list") as (file_system, path):
        infos = file_system.get_file_info(fs.FileSelector(path, allow_not_found=True))
    names = sorted(info.base_name for info in infos if info.type == fs.FileType.Directory)
    return [join_location(directory, name) for name in names]


class _RemoteFile(io.RawIOBase):
    """A file whose failed reads are retried, and then raise `StorageError` instead of `OSError`.

    Parsers raise `OSError` for invalid data, so a reader could not otherwise tell the two apart.
    """

    def __init__(self, location: str, file: pa.NativeFile) -> None:
        self._location, self._file, self._position = location, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size())[whence]
        return self._position

    @retry_transient_errors
    def read(self, size: int | None = -1) -> bytes:
        remaining_bytes = max(self._file.size() - self._position, 0)
        size = remaining_bytes if size is None or size < 0 else min(size, remaining_bytes)
        with convert_os_errors(self._location, "read"):
            data = self._file.read_at(size, self._position) if size else b""
        self._position += len(data)
        return data

    def close(self) -> None:
        self._file.close()
        super().close()


@retry_transient_errors
def open_input(location: str, mapped: bool = False) -> pa.NativeFile:
    with access_location(location, "read") as (file_system, path):
        if not is_local(location):
            return pa.PythonFile(_RemoteFile(location, file_system.open_input_file(path)), "r")
        return pa.memory_map(path) if mapped else file_system.open_input_file(path)


@retry_transient_errors
def read_bytes(location: str) -> bytes:
    with (
        access_location(location, "read") as (file_system, path),
        file_system.open_input_file(path) as file,
    ):
        return file.read()


@retry_transient_errors
def read_buffer(
    location: str, start: int = 0, size: int | None = None, mapped: bool = True
) -> pa.Buffer:
    """Return a byte range, cut at the end of the file. Only a local file can be `mapped`."""
    with access_location(location, "read") as (file_system, path):
        open_file = pa.memory_map if mapped and is_local(location) else file_system.open_input_file
        with open_file(path) as file:
            remaining_bytes = file.size() - file.seek(min(start, file.size()))
            return file.read_buffer(remaining_bytes if size is None else min(size, remaining_bytes))


def read_bytes_or_none(location: str) -> bytes | None:
    return read_bytes(location) if get_file_type(location) == "file" else None


class OutputStream:
    """A writable stream that tracks the size and the checksum of its data."""

    closed = False

    def __init__(self, stream: Any, checksummed: bool) -> None:
        self._stream = stream
        self._digest = xxhash.xxh3_128() if checksummed else None
        self.size = 0

    def write(self, data: Buffer) -> int:
        if self._digest:
            self._digest.update(data)
        byte_count = self._stream.write(data)
        self.size += byte_count
        return byte_count

    def tell(self) -> int:
        return self.size

    def flush(self) -> None:
        pass

    @property
    def checksum(self) -> str:
        return self._digest.hexdigest() if self._digest else ""


@contextmanager
def open_output(location: str, checksummed: bool = False) -> Iterator[OutputStream]:
    with access_location(location, "write") as (file_system, path):
        if is_local(location):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            # Unlink instead of truncating, because a reader may have memory-mapped the old file.
            with suppress(FileNotFoundError):
                os.unlink(path)
        try:
            with file_system.open_output_stream(path, compression=None) as stream:
                yield OutputStream(stream, checksummed)
        except BaseException:
            # Closing an S3 stream publishes the partially written object.
            with suppress(OSError):
                file_system.delete_file(path)
            raise


@retry_transient_errors
def write_bytes(location: str, data: bytes) -> None:
    with open_output(location) as output:
        output.write(data)


@retry_transient_errors
def compute_checksum(location: str) -> str:
    digest = xxhash.xxh3_128()
    with access_location(location, "read"), open_input(location) as file:
        while block := file.read(8 << 20):
            digest.update(block)
    return digest.hexdigest()


@retry_transient_errors
def move_file(source: str, destination: str) -> None:
    """Replace `destination` atomically, on one file system. On a disk, its parent must exist."""
    with access_location(destination, "write") as (file_system, path):
        file_system.move(resolve_location(source)[1], path)


def create_directory(location: str) -> None:
    """Create a directory and its parents on a disk. Object storage needs none."""
    if is_local(location):
        with convert_os_errors(location, "write"):
            os.makedirs(location, exist_ok=True)


@retry_transient_errors
def _delete_file(location: str) -> None:
    with access_location(location, "delete") as (file_system, path), suppress(FileNotFoundError):
        file_system.delete_file(path)


def delete_files(locations: Iterable[str]) -> None:
    for location in locations:
        _delete_file(location)


@retry_transient_errors
def delete_directory(location: str) -> None:
    if get_file_type(location) == "directory":
        with (
            access_location(location, "delete") as (file_system, path),
            suppress(FileNotFoundError),
        ):
            file_system.delete_dir(path)


def get_free_bytes(location: str) -> int | None:
    """Return the free bytes at `location`, which need not exist, or None for object storage."""
    if not is_local(location):
        return None
    while not os.path.exists(location):
        location = get_parent(location)
    return shutil.disk_usage(location).free


def generate_unique_name() -> str:
    """Return a random file name, so that two attempts at one task never write the same file."""
    return uuid.uuid4().hex
