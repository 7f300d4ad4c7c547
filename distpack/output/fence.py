"""Lets a job change its output directory only while it holds the lease.

Checking the lease before a write is not enough, because a process can be suspended between the two.
Every change is therefore a move from or to the job's staging directory, whose source or target
exists before the check. A successor deletes the lease file and then the staging directory, so that
either the check or the move fails.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from distpack import storage
from distpack.errors import DistpackError, StorageError


class LeaseLostError(DistpackError):
    """The lease file of this job no longer exists."""


class WriteFence(NamedTuple):
    """The part of a lease that tasks receive."""

    output_directory: str
    lease_location: str
    staging_directory: str

    @property
    def trash_directory(self) -> str:
        """Created once, with the lease. Creating it again would defeat the fence."""
        return storage.join_location(self.staging_directory, "trash")

    def check_held(self) -> None:
        if storage.get_file_type(self.lease_location) is None:
            raise LeaseLostError(
                f"Another job took over {storage.redact_uri(self.output_directory)} after this "
                "job's lease expired, so this job has stopped. Check that job's result."
            )

    def _move_file(self, source: str, destination: str) -> None:
        self.check_held()
        try:
            storage.move_file(source, destination)
        except StorageError:
            self.check_held()
            raise

    def publish_file(self, source: str, destination: str) -> None:
        """Move a complete file, from a directory that a successor empties, to `destination`."""
        storage.create_directory(storage.get_parent(destination))
        self._move_file(source, destination)

    @contextmanager
    def reserve_staged_file(self) -> Iterator[str]:
        """Yield a location to write and then publish. After an error, the file is deleted."""
        location = storage.join_location(self.staging_directory, storage.generate_unique_name())
        try:
            yield location
        except BaseException:
            with suppress(StorageError):
                storage.delete_files([location])
            raise

    @contextmanager
    def open_output(self, location: str) -> Iterator[storage.OutputStream]:
        """Yield a checksummed stream, whose data replaces `location` once it is complete."""
        with self.reserve_staged_file() as staged_location:
            with storage.open_output(staged_location, checksummed=True) as output:
                yield output
            self.publish_file(staged_location, location)

    @storage.retry_transient_errors
    def write_bytes(self, location: str, data: bytes) -> None:
        with self.open_output(location) as output:
            output.write(data)

    def delete_paths(self, locations: Iterable[str]) -> None:
        """Delete the files and directories that exist among `locations`."""
        for location in locations:
            if (file_type := storage.get_file_type(location)) is None:
                continue
            if storage.is_local(location):
                trash = storage.join_location(self.trash_directory, storage.generate_unique_name())
                self._move_file(location, trash)
                location = trash
            else:  # an object store has no atomic move, so only the check protects a deletion
                self.check_held()
            if file_type == "file":
                storage.delete_files([location])
            else:
                storage.delete_directory(location)
