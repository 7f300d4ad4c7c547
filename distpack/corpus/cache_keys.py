"""Keys the cache entries of input splits by their content, and not by names, paths or times.

The cache remembers the content hash of each version of a file, so an unchanged file is hashed
once. Entries that release 0.1.0 keyed by name and signature are used where they are provably right.
"""

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import batched

from msgspec import Struct

from distpack import storage
from distpack.corpus import signatures
from distpack.corpus.input_splits import InputFile, InputSplit
from distpack.runtime.runner import Runner

# Up to this size, hashing costs little, because the file stays in the page cache for its reader.
MAX_DRIVER_HASH_BYTES = 4 << 30
_HASH_DIRECTORY_NAME = "hashes-1"

type _Segment = tuple[str, int]  # a location and an offset


class _KnownHashes(Struct):
    hashes: dict[str, str]  # content hashes, by version key


def _is_covered_by_signature(file: InputFile) -> bool:
    return storage.is_local(file.location) and file.size <= 2 * signatures.SIGNATURE_EDGE_BYTES


def _compute_version_key(file: InputFile) -> str:
    location = storage.redact_uri(file.location)
    return storage.compute_fingerprint(location, file.signature, file.version)


def _hash_segments(_: None, segments: tuple[_Segment, ...]) -> list[str]:
    return [signatures.hash_segment(*segment) for segment in segments]


def _iter_content_hashes(files: list[InputFile], runner: Runner) -> Iterator[str]:
    segments = [
        (file.location, offset)
        for file in files
        for offset in signatures.list_segment_offsets(file)
    ]
    byte_count = sum(file.size for file in files)
    if byte_count <= MAX_DRIVER_HASH_BYTES:
        hashes = iter(
            signatures.map_concurrently(lambda segment: signatures.hash_segment(*segment), segments)
        )
    else:
        segments_per_task = len(segments) * signatures.HASH_SEGMENT_BYTES // byte_count
        tasks = list(batched(segments, min(max(segments_per_task, 1), 1024), strict=False))
        results = dict(runner.map(_hash_segments, None, tasks))
        hashes = (value for index in range(len(tasks)) for value in results[index])
    signatures.check_files_unchanged(files)
    for file in files:
        offsets = signatures.list_segment_offsets(file)
        yield signatures.combine_segment_hashes([next(hashes) for _ in offsets])


def _load_known_hashes(directory: str) -> dict[str, str]:
    known_hashes: dict[str, str] = {}
    for entry in storage.list_files(directory):
        if saved := storage.read_json_or_none(entry.location, _KnownHashes):
            known_hashes |= saved.hashes
    return known_hashes


def add_content_hashes(
    files: list[InputFile], cache_directory: str | None, runner: Runner
) -> list[InputFile]:
    """Return `files` with their content hashes. Without a cache, only if hashing is cheap."""
    is_cheap = sum(file.size for file in files) <= MAX_DRIVER_HASH_BYTES
    directory = cache_directory and storage.join_location(cache_directory, _HASH_DIRECTORY_NAME)
    known_hashes = _load_known_hashes(directory) if directory else {}
    keys = list(map(_compute_version_key, files))
    unknown_files = {
        key: file
        for key, file in zip(keys, files)
        if key not in known_hashes
        and (directory or (is_cheap and storage.is_local(file.location)))
        and not signatures.is_on_hub(file.location)  # its version is already a hash
    }
    new_hashes = dict(zip(unknown_files, _iter_content_hashes([*unknown_files.values()], runner)))
    saved_hashes = {
        key: content_hash
        for key, content_hash in new_hashes.items()
        if not _is_covered_by_signature(unknown_files[key])
    }
    if directory and saved_hashes:
        location = storage.join_location(directory, f"{storage.generate_unique_name()}.json")
        storage.write_checksummed_json(location, _KnownHashes(saved_hashes))
    known_hashes |= new_hashes
    return [file._replace(content_hash=known_hashes.get(key)) for key, file in zip(keys, files)]


def get_content_id(file: InputFile) -> str:
    """Return a string that differs whenever the content of `file` may differ."""
    return file.content_hash or f"{file.name} {file.signature} {file.version}"


def assign_content_keys(input_splits: Iterable[InputSplit], skip_bad: bool) -> list[InputSplit]:
    """Return `input_splits` with keys that depend only on their content, and are distinct."""
    keyed_splits, occurrence_counts = [], Counter[str]()
    for input_split in input_splits:
        content = [
            (get_content_id(file), file.format, file.compression, start, end, file.text_delimiter)
            for _, file, start, end in input_split.file_ranges
        ]
        content_key = storage.compute_fingerprint(
            input_split.text_field, skip_bad, content, *input_split.get_selection_key()
        )
        key = storage.compute_fingerprint(content_key, occurrence_counts[content_key])
        occurrence_counts[content_key] += 1
        keyed_splits.append(input_split._replace(key=key))
    return keyed_splits


def list_commit_times(directory: str) -> dict[str, int]:
    """Return the time of the oldest commit under `directory` that has each key."""
    times: dict[str, int] = {}
    for entry in storage.list_files(directory):
        key, suffix = posixpath.splitext(posixpath.basename(storage.get_path(entry.location)))
        if suffix == ".json":
            times[key] = min(times.get(key, entry.modified_ns), entry.modified_ns)
    return times


def is_unchanged_since(input_split: InputSplit, time_ns: int) -> bool:
    """Return whether an entry that was committed at `time_ns` under the signatures is valid."""
    return all(
        _is_covered_by_signature(file) or signatures.get_change_time_ns(file) <= time_ns
        for _, file, _, _ in input_split.file_ranges
    )


def assign_token_cache_keys(
    input_splits: list[InputSplit], skip_bad: bool, cache_directory: str
) -> list[InputSplit]:
    """Return `input_splits` with content keys, except those with a valid entry under their key."""
    times = list_commit_times(storage.join_location(cache_directory, "tokens-1"))
    return [
        input_split
        if input_split.key in times and is_unchanged_since(input_split, times[input_split.key])
        else keyed_split
        for input_split, keyed_split in zip(
            input_splits, assign_content_keys(input_splits, skip_bad)
        )
    ]
