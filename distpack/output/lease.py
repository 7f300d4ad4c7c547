"""A lease that gives one job exclusive use of an output directory, on any storage.

It only writes, lists and deletes files. Each job writes a lease file, updates a heartbeat file, and
proceeds only when no other lease file exists. A lease whose heartbeat stops has expired and is
deleted; if its holder resumes, its `WriteFence` rejects every change.
"""

import os
import socket
import threading
import time
from contextlib import suppress

import psutil
from msgspec import Struct, field

from distpack import storage
from distpack.errors import DistpackError
from distpack.output.fence import WriteFence

LEASE_TIMEOUT_SECONDS = 15.0
HEARTBEAT_INTERVAL_SECONDS = 2.0  # GCS allows one write per second to an object
_POLLS_PER_TIMEOUT = 60
# Jobs of other releases look for these suffixes, so they must not change.
_LEASE_SUFFIX = ".claim"
_HEARTBEAT_SUFFIX = ".pulse"


class LeaseHolder(Struct):
    machine_id: str = field(name="machine")
    process_id: int = field(name="process")


def _get_machine_id() -> str:
    """Return an id for the host, boot and PID namespace, within which process ids are unique."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{socket.gethostname()} {psutil.boot_time():.0f} {namespace}"


def _has_exited(holder: LeaseHolder | None) -> bool:
    """Return True only if `holder` is a process of this machine that no longer runs."""
    if holder is None or holder.machine_id != _get_machine_id():
        return False
    try:
        return psutil.Process(holder.process_id).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Lease:
    def __init__(self, state_directory: str, output_directory: str) -> None:
        self._lease_directory = storage.join_location(state_directory, "claims")
        self._staging_root = storage.join_location(state_directory, "staging")
        self._redacted_output = storage.redact_uri(output_directory)
        self._name = f"{time.time_ns():020}-{storage.generate_unique_name()}"
        # The heartbeat is a separate file: rewriting the lease file would hide its deletion.
        self.location, self._heartbeat_location = self._get_locations(self._name)
        staging_directory = storage.join_location(self._staging_root, self._name)
        self.fence = WriteFence(output_directory, self.location, staging_directory)
        self._stop_event = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._write_heartbeats, daemon=True)

    def _get_locations(self, name: str) -> tuple[str, str]:
        """Return the locations of the lease file and the heartbeat file of the lease `name`."""
        return (
            storage.join_location(self._lease_directory, name + _LEASE_SUFFIX),
            storage.join_location(self._lease_directory, name + _HEARTBEAT_SUFFIX),
        )

    def _write_heartbeats(self) -> None:
        heartbeat_count = 0
        while not self._stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            heartbeat_count += 1
            with suppress(DistpackError):
                storage.write_json(self._heartbeat_location, heartbeat_count)

    def list_other_leases(self) -> list[str]:
        entries = storage.list_files(self._lease_directory)
        file_names = (os.path.basename(storage.get_path(entry.location)) for entry in entries)
        return [
            file_name.removesuffix(_LEASE_SUFFIX)
            for file_name in file_names
            if file_name.endswith(_LEASE_SUFFIX) and file_name != self._name + _LEASE_SUFFIX
        ]

    def _wait_for_lease_expiry(self, name: str) -> None:
        """Delete the lease `name` once it has expired, or raise if its heartbeat continues."""
        lease_location, heartbeat_location = self._get_locations(name)
        # Of two jobs that start concurrently, the later one fails first, so the earlier proceeds.
        max_heartbeat_count, heartbeats = 1 if name < self._name else 4, set()
        # Counting polls, unlike a deadline, excludes time during which this process is suspended.
        for _ in range(_POLLS_PER_TIMEOUT):
            if name not in self.list_other_leases():
                break
            with suppress(DistpackError):  # the files may be deleted during the read
                if _has_exited(storage.read_json_or_none(lease_location, LeaseHolder)):
                    break
                heartbeats.add(storage.read_json_or_none(heartbeat_location, int))
            if len(heartbeats - {None}) > max_heartbeat_count:
                raise DistpackError(
                    f"Another job is writing to {self._redacted_output}. Wait for it, or choose "
                    "another directory with -o."
                )
            time.sleep(LEASE_TIMEOUT_SECONDS / _POLLS_PER_TIMEOUT)
        self.fence.check_held()
        storage.delete_files([lease_location, heartbeat_location])

    def acquire(self) -> None:
        storage.write_json(self.location, LeaseHolder(_get_machine_id(), os.getpid()))
        self._heartbeat_thread.start()
        for name in self.list_other_leases():
            self._wait_for_lease_expiry(name)
        # Listing before the check ensures that a successor's directory is never deleted.
        staging_directories = storage.list_directories(self._staging_root)
        self.fence.check_held()
        for directory in staging_directories:
            storage.delete_directory(directory)
        storage.create_directory(self.fence.trash_directory)

    def release(self) -> None:
        self._stop_event.set()
        if self._heartbeat_thread.is_alive():
            self._heartbeat_thread.join()
        with suppress(DistpackError):
            storage.delete_files([self.location, self._heartbeat_location])
            storage.delete_directory(self.fence.staging_directory)
