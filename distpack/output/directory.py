"""Manages the output directory during a job: which files may be replaced, and which are deleted.

Until the job ends, `OUT/.distpack` contains its lease, its task commits and a journal of the files
that it has started to write. Only files listed in a journal or a manifest are replaced or deleted.
A job that replaces a finished output writes to a pending directory there; see `replacement`.
"""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import filterfalse
from typing import Any, Self

from msgspec import Struct

from distpack import storage
from distpack.errors import DistpackError, StorageError
from distpack.formats.manifest import FileInfo, Manifest, encode_indented_json, read_manifest
from distpack.formats.megatron_index import remove_content_fingerprint
from distpack.formats.shard_reader import read_verified_manifest
from distpack.output.fence import LeaseLostError
from distpack.output.lease import Lease
from distpack.output.replacement import (
    CARD_PATH,
    SHARD_DIRECTORIES,
    install_pending_output,
    list_output_file_sizes,
    preserve_edited_card,
)
from distpack.output.shared_paths import require_shared_paths
from distpack.runtime.runner import Runner

logger = logging.getLogger(__name__)

# distpack writes these files, but a manifest does not list them.
_UNLISTED_PATHS = ("manifest.json", "run.json", "report.html")
_OUTPUT_PATH_PATTERN = re.compile(
    r"(manifest|run|tokenizer|tokenizer_config)\.json|report\.html|README\.md|rejects\.jsonl"
    r"|removed\.parquet"
    r"|blend(-validation)?\.txt|data/(train|validation)-.*\.(arrow|parquet|bin|idx)"
    r"|index/(train|validation)-\d+\.(rows|idx)"
)
# transformers writes these beside a tokenizer, and they override the files that distpack writes.
_TOKENIZER_OVERRIDE_PATHS = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json")


class _Journal(Struct, omit_defaults=True):
    """`key` is the fingerprint of the job whose shards the task commits describe."""

    key: str
    files: list[FileInfo]
    pending_name: str = ""  # of the directory that the job writes, if it replaces an output


class _RunInfo(Struct):
    """The field of `run.json` that identifies the job."""

    key: str


class OutputDirectory:
    """A context manager that holds the lease. `key` is the fingerprint of input and settings."""

    def __init__(self, location: str, key: str, scratch_root: str | None, overwrite: bool) -> None:
        self.location, self.key, self._overwrite = location, key, overwrite
        self._state_directory = storage.join_location(location, ".distpack")
        self._scratch_root = storage.normalize_location(scratch_root) if scratch_root else None
        self.scratch_directory = self._get_state_location("scratch")
        self.shard_commit_directory = self._get_state_location("shards")
        self._lease = Lease(self._state_directory, location)
        self.fence = self._lease.fence
        self._managed_paths: set[str] = set()  # written by distpack, and so replaceable
        self._old_manifest: Manifest | None = None
        self._pending_name = ""
        self._probe_locations: list[str] = []
        self._is_writing = False
        self.finished_manifest: Manifest | None = None

    @property
    def write_directory(self) -> str:
        """The directory that holds this job's output files until `commit_output`."""
        if self._pending_name:
            return self._get_state_location("pending", self._pending_name)
        return self.location

    def _get_location(self, path: str) -> str:
        return storage.join_location(self.location, path)

    def _get_state_location(self, *names: str) -> str:
        return storage.join_location(self._state_directory, *names)

    def _read_journals(self) -> dict[str, _Journal]:
        """Return each readable journal, by location."""
        return {
            entry.location: journal
            for entry in storage.list_files(self._get_state_location("journal"))
            if (journal := storage.read_json_or_none(entry.location, _Journal))
        }

    def _is_managed(self, path: str) -> bool:
        """A journal lists a Megatron file before its content fingerprint is known."""
        return not self._managed_paths.isdisjoint((path, remove_content_fingerprint(path)))

    def _list_stale_paths(self, current_paths: Iterable[str]) -> list[str]:
        paths = list_output_file_sizes(self.location).keys() - set(current_paths)
        return sorted(filter(self._is_managed, paths))

    def _list_paths_absent_from(self, manifest: Manifest) -> list[str]:
        return self._list_stale_paths(
            [*_UNLISTED_PATHS, *(file.path for file in manifest.list_files())]
        )

    def _load_journals(self) -> None:
        """Resume this job's pending directory, or finish installing a committed one."""
        journals = self._read_journals().values()
        self._managed_paths = {file.path for journal in journals for file in journal.files}
        for key, name in {(journal.key, journal.pending_name) for journal in journals}:
            directory = self._get_state_location("pending", name)
            if name and storage.get_file_type(storage.join_location(directory, "manifest.json")):
                stale_paths = self._list_paths_absent_from(read_manifest(directory))
                install_pending_output(self.fence, directory, stale_paths)
                self._overwrite &= key != self.key
            elif name and key == self.key:
                self._pending_name = name

    def _is_complete(self, manifest: Manifest, sizes: dict[str, int]) -> bool:
        try:
            read_verified_manifest(self.location)
        except StorageError:
            raise
        except DistpackError:
            return False
        return all(
            file.path in sizes and (file.path == CARD_PATH or sizes[file.path] == file.size)
            for file in manifest.list_files()
        )

    def _validate_existing_output(self) -> None:
        """Raise if the job would overwrite other data. Set `finished_manifest` if it is done."""
        redacted_location = storage.redact_uri(self.location)
        sizes = list_output_file_sizes(self.location)
        try:
            manifest = self._old_manifest = read_manifest(self.location)
        except StorageError:
            raise
        except DistpackError:
            self._pending_name = ""
        else:
            self._pending_name = self._pending_name or storage.generate_unique_name()
            files = manifest.list_files()
            self._managed_paths.update(_UNLISTED_PATHS, (file.path for file in files))
            run_info = storage.read_json_or_none(self._get_location("run.json"), _RunInfo)
            is_same_job = run_info is not None and run_info.key == self.key
            if not is_same_job and not self._overwrite:
                raise DistpackError(
                    f"{redacted_location} contains a finished output of other input or settings. "
                    "Choose another directory with -o, or replace it with --overwrite."
                )
            if is_same_job and not self._overwrite and self._is_complete(manifest, sizes):
                self.finished_manifest = manifest
                return
        for path in filterfalse(self._is_managed, sizes):
            if _OUTPUT_PATH_PATTERN.fullmatch(path) or path in _TOKENIZER_OVERRIDE_PATHS:
                raise DistpackError(
                    f"{redacted_location} has a {path} that distpack did not write, and will not "
                    "replace. Move it, or choose another directory with -o."
                )

    def __enter__(self) -> Self:
        if storage.get_file_type(self.location) == "file":
            raise DistpackError(
                f"{storage.redact_uri(self.location)} is a file. Pass a directory to -o."
            )
        if "/runtime_resources/working_dir_files/" in self.location:
            raise DistpackError(
                "A relative -o is inside Ray's copy of the working directory, which Ray deletes. "
                "Pass an absolute path on a shared disk, or a URI."
            )
        try:
            self._lease.acquire()
            self._load_journals()
            self._validate_existing_output()
            if self._scratch_root:
                self.scratch_directory = storage.join_location(
                    self._scratch_root, f"distpack-{self._load_or_create_scratch_id():x}"
                )
        except BaseException:
            self._release_lease()
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if isinstance(error, Exception):
                self.check_lease()  # losing it explains any other error, such as a missing file
            storage.delete_files(self._probe_locations)
        except LeaseLostError:
            with suppress(DistpackError):
                self._delete_orphaned_state()
            raise
        except StorageError:
            logger.info("Could not clean up %s.", storage.redact_uri(self.location))
        finally:
            self._release_lease()

    def _delete_orphaned_state(self) -> None:
        """Delete what this job's tasks wrote after a successor had finished and cleaned up."""
        self._lease.release()
        is_finished = storage.get_file_type(self._get_location("manifest.json"))
        if is_finished and not self._lease.list_other_leases():
            self._lease = Lease(self._state_directory, self.location)
            self.fence = self._lease.fence
            self._lease.acquire()
            if not self._read_journals():
                self.delete_job_state()

    def _release_lease(self) -> None:
        self._lease.release()
        with suppress(DistpackError):
            if not storage.list_files(self._state_directory):
                storage.delete_directory(self._state_directory)

    def _load_or_create_scratch_id(self) -> int:
        location = self._get_state_location("scratch-name.json")
        scratch_id = storage.read_json_or_none(location, int)
        if scratch_id is None:
            scratch_id = int(storage.generate_unique_name()[:15], 16)
            self.fence.write_bytes(location, str(scratch_id).encode())
        return scratch_id

    def check_lease(self) -> None:
        self.fence.check_held()

    def check_paths_visible(
        self, runner: Runner, input_locations: list[str], cache_directory: str | None
    ) -> None:
        """Make the job fail if a node cannot access the input, output, scratch or cache paths."""
        if not runner.is_distributed:
            return
        paths_by_probe = {location: location for location in input_locations}
        paths_by_probe[self._lease.location] = self.location
        # The name is the same on a rerun, which therefore deletes the probe of a killed job.
        probe_name = f"{storage.compute_fingerprint(storage.redact_uri(self.location))}.probe"
        for directory in filter(None, (self._scratch_root, cache_directory)):
            self._probe_locations.append(storage.join_location(directory, probe_name))
            storage.write_bytes(self._probe_locations[-1], b"")
            paths_by_probe[self._probe_locations[-1]] = directory
        require_shared_paths(runner, paths_by_probe)

    def check_free_space(self, shard_bytes: int, uses_shuffle: bool) -> None:
        """Raise before the disk fills if the shards and their shuffle files cannot fit."""
        free_bytes = storage.get_free_bytes(self.location)
        if free_bytes is None:
            return
        required_bytes = shard_bytes
        if uses_shuffle and not self._scratch_root:
            shuffle_bytes = sum(
                sum(storage.list_file_sizes(directory).values())
                for directory in storage.list_directories(self.scratch_directory)
                if f"scatter-{self.key}" in directory
            )
            required_bytes += max(shard_bytes - shuffle_bytes, 0)
        sizes = list_output_file_sizes(self.write_directory)
        required_bytes -= sum(size for path, size in sizes.items() if self._is_managed(path))
        if required_bytes > free_bytes:
            remedy = "free some space"
            if self._old_manifest:
                remedy += ", or delete the old output, which stays until the new one is complete,"
            raise DistpackError(
                f"The disk is too full{' for both outputs' if self._old_manifest else ''}: packing "
                f"requires {required_bytes / 1e9:.3g} GB more in {self.location}, and "
                f"{free_bytes / 1e9:.3g} GB are free. Finished work is kept: {remedy} and run the "
                "same command again."
            )

    def begin_writing(self, shard_paths: Iterable[str] = ()) -> None:
        """Journal `shard_paths`, and delete the files of any other unfinished job."""
        self._is_writing = True
        journals, new_paths = self._read_journals(), set(shard_paths)
        is_resuming = {journal.key for journal in journals.values()} == {self.key}
        if not is_resuming:
            self.fence.delete_paths([self.shard_commit_directory])
        pending_directories = storage.list_directories(self._get_state_location("pending"))
        self.fence.delete_paths(set(pending_directories) - {self.write_directory})
        self._write_journal(self._managed_paths | new_paths | set(_UNLISTED_PATHS))
        self.fence.delete_paths(journals)
        if not self._old_manifest and not is_resuming:
            stale_paths = [p for p in self._list_stale_paths([]) if p.startswith(SHARD_DIRECTORIES)]
            self.fence.delete_paths(map(self._get_location, stale_paths))

    def _write_journal(self, paths: set[str]) -> None:
        self._managed_paths |= paths
        files = [FileInfo(path, 0, "") for path in sorted(paths)]
        journal = storage.encode_checksummed_json(_Journal(self.key, files, self._pending_name))
        for _ in range(2):  # unlike other state, a corrupt journal cannot be rebuilt
            location = self._get_state_location("journal", storage.generate_unique_name())
            self.fence.write_bytes(location, journal)

    def add_files(self, manifest: Manifest, files: dict[str, Iterable[bytes]]) -> None:
        """Write `files`, which maps relative paths to content, and list them in `manifest`."""
        if not self._is_writing:
            self.begin_writing()
        self._write_journal(set(files))
        for path, blocks in files.items():
            with self.fence.open_output(
                storage.join_location(self.write_directory, path)
            ) as output:
                for block in blocks:
                    output.write(block)
            manifest.files.append(FileInfo(path, output.size, output.checksum))

    def commit_output(self, manifest: Manifest, run_info: dict[str, Any], report: str) -> None:
        """Write the metadata and delete stale files. The manifest, written last, is the commit."""
        directory, stale_paths = self.write_directory, self._list_paths_absent_from(manifest)
        if self._old_manifest:
            preserve_edited_card(self.fence, directory, self._old_manifest, manifest)
        else:
            self.fence.delete_paths(map(self._get_location, stale_paths))
        for path, data in (
            ("report.html", report.encode(errors="backslashreplace")),
            ("run.json", encode_indented_json({"key": self.key, **run_info})),
            ("manifest.json", manifest.to_json()),
        ):
            self.fence.write_bytes(storage.join_location(directory, path), data)
        if self._old_manifest:
            install_pending_output(self.fence, directory, stale_paths)

    def delete_job_state(self) -> None:
        """Delete all job state except the leases, which their holders delete."""
        if self._scratch_root:  # it may be on another file system, where the fence cannot move it
            self.check_lease()
            storage.delete_directory(self.scratch_directory)
        names = "scratch", "shards", "pending", "journal", "scratch-name.json"
        self.fence.delete_paths(map(self._get_state_location, names))
