"""Reads `hf://datasets/OWNER/NAME[@REVISION]/PATH` from the Hugging Face Hub.

A job pins the revision to one commit before it lists the files, so a later push cannot change them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
import pyarrow as pa
from huggingface_hub import HfApi, HfFileSystem
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.hf_file_system import HfFileSystemFile
from huggingface_hub.utils import parse_hf_uri
from pyarrow import fs

from distpack.errors import DistpackError
from distpack.storage.files import FileEntry
from distpack.storage.locations import get_path, redact_uri, replace_path


@contextmanager
def _convert_hub_errors() -> Iterator[None]:
    """Raise the `OSError` that callers of a file system expect."""
    try:
        yield
    except (RepositoryNotFoundError, RevisionNotFoundError) as error:
        missing = "revision" if isinstance(error, RevisionNotFoundError) else "data set"
        raise OSError(f"the Hub has no such {missing}, or it needs `hf auth login`") from None
    except (httpx2.TransportError, ValueError) as error:
        raise OSError(f"the request to the Hub failed ({error})") from None


class _HubFile(HfFileSystemFile):
    def read(self, length: int = -1) -> bytes:
        with _convert_hub_errors():
            return super().read(length)


class _HubHandler(fs.FSSpecHandler):
    """A read-only file system."""

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        with _convert_hub_errors():
            return super().get_file_info(paths)

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        with _convert_hub_errors():
            return super().get_file_info_selector(selector)

    def open_input_file(self, path: str) -> pa.NativeFile:
        with _convert_hub_errors():
            # Readers buffer their own reads, so fsspec must not read ahead.
            return pa.PythonFile(_HubFile(self.fs, path, mode="rb", cache_type="none"), "r")

    def open_output_stream(self, path: str, metadata: Any) -> pa.NativeFile:
        raise OSError("hf:// is only for input")


def connect_to_hub() -> fs.FileSystem:
    """Return the calling thread's file system. `HfFileSystem` caches one for each thread."""
    return fs.PyFileSystem(_HubHandler(HfFileSystem()))


def pin_revision(location: str) -> str:
    """Return `location` with the commit that its revision, or the default branch, points to."""
    try:
        uri = parse_hf_uri(f"hf://{get_path(location)}")
    except ValueError:
        uri = None
    if uri is None or uri.type != "dataset":
        raise DistpackError(
            f"{redact_uri(location)} is not a data set on the Hub. "
            "Write it as hf://datasets/OWNER/NAME, optionally followed by @REVISION and /PATH."
        )
    with _convert_hub_errors():
        commit = HfApi().dataset_info(uri.id, revision=uri.revision).sha
    return replace_path(location, f"datasets/{uri.id}@{commit}/{uri.path_in_repo}".rstrip("/"))


def read_entry(location: str) -> FileEntry:
    """Return the entry of a file. Its version is the Git hash of its content."""
    with _convert_hub_errors():
        info = HfFileSystem().info(get_path(location))
    return FileEntry(location, info["size"], 0, info["blob_id"])
