"""Notices an input that was rewritten with the same signature, and so the same job fingerprint."""

from msgspec import Struct

from distpack import storage
from distpack.corpus import signatures
from distpack.corpus.cache_keys import get_content_id
from distpack.corpus.input_splits import InputFile
from distpack.errors import DistpackError
from distpack.output.directory import OutputDirectory


class _RunInfo(Struct):
    """The field of `run.json` that has the version and content hash of each input file."""

    versions: list[tuple[str, str | None]] = []


def list_versions(files: list[InputFile]) -> list[tuple[str, str | None]]:
    return [(file.version, file.content_hash) for file in files]


def check_finished_output_is_current(output: str, files: list[InputFile]) -> None:
    """Raise if a file differs from the one that the finished job in `output` read."""
    run_info = storage.read_json_or_none(storage.join_location(output, "run.json"), _RunInfo)
    recorded_versions = run_info.versions if run_info else []

    def check_file(item: tuple[InputFile, tuple[str, str | None]]) -> None:
        file, (version, content_hash) = item
        recorded_file = file._replace(version=version, content_hash=content_hash)
        if not signatures.has_listed_content(recorded_file, file.version):
            raise DistpackError(
                f"{storage.redact_uri(output)} contains a finished output of other input: "
                f"{storage.redact_uri(file.location)} has been written since. Choose another "
                "directory with -o, or replace it with --overwrite."
            )

    signatures.map_concurrently(check_file, list(zip(files, recorded_versions)))


def discard_stale_job_state(output_directory: OutputDirectory, files: list[InputFile]) -> None:
    """Delete the work of a stopped run of this job if it read other content."""
    scratch_directory = output_directory.scratch_directory
    location = storage.join_location(scratch_directory, f"inputs-{output_directory.key}.json")
    fingerprint = storage.compute_fingerprint(list(map(get_content_id, files)))
    recorded_fingerprint = storage.read_json_or_none(location, str)
    if recorded_fingerprint not in (None, fingerprint):
        output_directory.fence.delete_paths([output_directory.shard_commit_directory])
        output_directory.check_lease()
        storage.delete_directory(scratch_directory)
    if recorded_fingerprint != fingerprint:
        storage.write_json(location, fingerprint)
