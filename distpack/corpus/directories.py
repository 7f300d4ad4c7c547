"""Selects the data files of a directory or glob by the conventions of the tool that wrote it.

`select_files` puts every matched file in exactly one group: read, held out, or skipped.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct, field

from distpack import storage
from distpack.config import InputFormat, JobConfig
from distpack.corpus import dataset_splits
from distpack.corpus.file_formats import (
    BINARY_SUFFIXES,
    GENERATED_SUFFIXES,
    FileType,
    get_file_type,
)
from distpack.corpus.input_splits import InputFile
from distpack.corpus.listing import Listing, get_relative_path
from distpack.corpus.tables import read_schema_or_none
from distpack.errors import DistpackError
from distpack.formats.manifest import read_manifest

_METADATA_FILE_PATTERN = re.compile(
    r"(readme|licen[sc]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|_success", re.I
)
# Beside files of records, these document the data set. Among text files, they may be its content.
_DOCUMENTATION_FILE_PATTERN = re.compile(
    r"(^|/)(readme|licen[sc]e|copying|notice|authors|citation|change(log|s)|contributing"
    r"|code_of_conduct|data_?(card|sheet)|requirements|(md5|sha\d+|check)sums?)"
    r"([-_.][^/]*)?\.(md|txt)$",
    re.I,
)
_HIDDEN_PATH_PATTERN = re.compile(
    r"(^|/)(\.|(_temporary|__pycache__|__MACOSX)/)"
    r"|(\._COPYING_|\.(crc|tmp|incomplete|inprogress)|_\$folder\$|~)$"
)
# Spark and pyarrow hide these paths. A partition directory such as `_year=2020` is not hidden.
_UNDERSCORE_PATH_PATTERN = re.compile(r"(^|/)_[^/=]*(/|$)")
_DATASETS_CACHE_PATTERN = re.compile(r"cache-.*\.arrow")
_PROJECT_JSON_PATTERN = re.compile(r"(^|/)(package(-lock)?|[jt]sconfig[\w.-]*|composer)\.json$")
_OUTPUT_SHARD_PATTERN = re.compile(r"(data/)?(train|validation)-\d{5,}\.(arrow|parquet)")
_MIN_CODE_TO_MARKDOWN_RATIO = 0.1


class FileSelection(NamedTuple):
    """Paths relative to the root of a listing."""

    formats: dict[str, InputFormat]  # of the files to read and of the held-out files
    held_out_splits: dict[str, str]  # the split of each file that is not read because of its split
    validation_paths: set[str]  # read, but into the output's validation split
    is_source_tree: bool = False


class _DataFile(Struct):
    filename: str


class _DatasetState(Struct):
    """The state.json that `Dataset.save_to_disk` writes."""

    data_files: list[_DataFile] = field(name="_data_files")


def _find_directories_with(listing: Listing, name: str) -> set[str]:
    return {posixpath.dirname(path) for path in listing.entries if f"/{path}".endswith(f"/{name}")}


def _check_files_exist(listing: Listing, paths: set[str], index_path: str) -> None:
    if missing_paths := paths - listing.entries.keys():
        raise DistpackError(
            f"{storage.redact_uri(listing.get_location(index_path))} lists "
            f"{min(missing_paths)}, which is missing. Copy the data set again."
        )


def _list_output_directories(listing: Listing) -> set[str]:
    manifest_directories = _find_directories_with(listing, "manifest.json")
    return manifest_directories & _find_directories_with(listing, "run.json")


def _iter_excluded_prefixes(listing: Listing, job: JobConfig) -> Iterator[str]:
    """Yield the subdirectories that this job writes to, or that hold an earlier output."""
    yield from (f"{directory}/" for directory in _list_output_directories(listing) if directory)
    for directory in filter(None, (job.output, job.execution.cache, job.execution.scratch)):
        if prefix := get_relative_path(storage.normalize_location(directory), listing.root):
            yield prefix


def _filter_saved_datasets(listing: Listing, paths: list[str]) -> list[str]:
    """Remove the files that `datasets` cached beside a data set's own files."""
    state_directories = _find_directories_with(listing, "state.json")
    info_directories = _find_directories_with(listing, "dataset_info.json")
    listed_paths: dict[str, set[str]] = {}
    for directory in state_directories.intersection(map(posixpath.dirname, paths)):
        state_path = posixpath.join(directory, "state.json")
        state = storage.read_json_or_none(listing.get_location(state_path), _DatasetState)
        if state:
            names = (file.filename for file in state.data_files)
            listed_paths[directory] = {posixpath.join(directory, name) for name in names}
            _check_files_exist(listing, listed_paths[directory], state_path)

    def is_data_file(path: str) -> bool:
        directory, name = posixpath.split(path)
        if directory in listed_paths:
            return path in listed_paths[directory]
        return not (directory in info_directories and _DATASETS_CACHE_PATTERN.fullmatch(name))

    return list(filter(is_data_file, paths))


def _check_delta_logs(listing: Listing, paths: list[str]) -> None:
    """Raise for a Delta Lake table whose directory can hold files with deleted or old rows."""
    for path, entry in listing.entries.items():
        table_prefix, separator, name = path.partition("_delta_log/")
        if not separator or not name.endswith((".json", ".parquet")):
            continue
        is_append_only = name.endswith(".json") and b'"remove"' not in storage.read_bytes(
            entry.location
        )
        if not is_append_only and any(path.startswith(table_prefix) for path in paths):
            raise DistpackError(
                f"{storage.redact_uri(listing.get_location(table_prefix))} is a Delta Lake table "
                "that may keep files of earlier versions. Export the table to Parquet."
            )


def _is_source_tree(listing: Listing, file_types: dict[str, FileType]) -> bool:
    """Return whether source code outweighs the data files, so that it is not a script for them."""
    byte_counts = Counter[str]()
    for path, file_type in file_types.items():
        if file_type.is_source_code:
            byte_counts["code"] += listing.entries[path].size
        elif file_type.format and not _PROJECT_JSON_PATTERN.search(path):
            group = "markdown" if file_type.suffix == ".md" else "data"
            byte_counts[group] += listing.entries[path].size
    markdown_threshold = byte_counts["markdown"] * _MIN_CODE_TO_MARKDOWN_RATIO
    return byte_counts["code"] > max(byte_counts["data"], markdown_threshold)


def _has_train_records(file_types: dict[str, FileType]) -> bool:
    """Return whether the root, or a directory in it, has records named as a train split."""
    paths = [
        path
        for path, file_type in file_types.items()
        if file_type.format not in (None, "text") and path.count("/") <= 1
    ]
    labels = dataset_splits.label_paths(paths, set()).values()
    return any(label.split == "train" for label in labels)


def _get_source_tree_format(file_type: FileType) -> InputFormat | None:
    is_text = file_type.is_source_code or file_type.suffix in (".json", ".csv", ".tsv")
    return "text" if is_text else file_type.format


def _check_unknown_bytes(
    listing: Listing, file_types: dict[str, FileType], formats: dict[str, InputFormat]
) -> None:
    unknown_bytes = Counter[str]()
    for path in sorted(file_types.keys() - formats.keys()):
        if (suffix := file_types[path].suffix) not in GENERATED_SUFFIXES:
            unknown_bytes[suffix or "no suffix"] += listing.entries[path].size
    known_bytes = sum(listing.entries[path].size for path in formats)
    if formats and unknown_bytes.total() > known_bytes:
        fraction = unknown_bytes.total() / (unknown_bytes.total() + known_bytes)
        suffixes = ", ".join(suffix for suffix, _ in unknown_bytes.most_common(3))
        largest_path = max(formats, key=lambda path: listing.entries[path].size)
        example_suffix = largest_path.removeprefix(file_types[largest_path].stem)
        raise DistpackError(
            f"{fraction:.0%} of the bytes in {storage.redact_uri(listing.location)} are in files "
            f"of unknown format ({suffixes}), and would be skipped. To include them, name their "
            "format, such as --input-format text. To omit them, pass a glob such as "
            f"'{storage.redact_uri(listing.get_location(f'**/*{example_suffix}'))}'."
        )


def _check_copies(listing: Listing, formats: dict[str, InputFormat]) -> None:
    """Raise if two files differ in name only by their compression or their format of records."""
    paths_by_key: dict[tuple[str, str], str] = {}
    for path, file_format in formats.items():
        file_type = get_file_type(path)
        is_text = file_format == "text" or not file_type.format
        key = file_type.stem, file_type.suffix if is_text else ""
        if (first_path := paths_by_key.setdefault(key, path)) != path:
            pattern = listing.get_location(f"**/*{first_path.removeprefix(file_type.stem)}")
            raise DistpackError(
                f"{first_path} and {path} in {storage.redact_uri(listing.root)} appear to be "
                "copies of the same data, which would be read twice. Select one format with a "
                f"glob such as '{storage.redact_uri(pattern)}'. If they differ, pass one glob "
                "for each format, or name the files."
            )


def _list_output_shards(listing: Listing) -> list[str]:
    """Return the matched shards if the root is a distpack output or its `data` directory."""
    display_location = storage.redact_uri(listing.root)
    paths = list(filter(_OUTPUT_SHARD_PATTERN.fullmatch, listing.matched_paths))
    if "" in _list_output_directories(listing):
        shard_paths = {shard.path for shard in read_manifest(listing.root).shards}
        _check_files_exist(listing, shard_paths, "manifest.json")
        if any(path.endswith(".bin") for path in shard_paths):
            raise DistpackError(
                f"{display_location} is a Megatron or bin output, which cannot be packed again. "
                "Pack its input instead."
            )
        paths = [path for path in paths if path in shard_paths]
    if not paths:
        return []
    entry, file_format = listing.entries[paths[0]], get_file_type(paths[0]).format
    assert file_format
    schema = read_schema_or_none(InputFile(entry.location, "", entry.size, "", file_format, None))
    if schema is None or "seq_record" not in schema.names:
        return []
    is_output_root = paths[0].startswith("data/")
    output_location = listing.root if is_output_root else storage.get_parent(listing.root)
    has_manifest, has_job_state = (
        storage.get_file_type(storage.join_location(output_location, name))
        for name in ("manifest.json", ".distpack")
    )
    if has_job_state and not has_manifest:
        raise DistpackError(f"{display_location} is an unfinished output. Finish its job first.")
    return paths


def _select_formats(listing: Listing, job: JobConfig) -> tuple[dict[str, InputFormat], bool]:
    """Return the format of each data file of any split, and whether they form a source tree."""
    excluded_prefixes = tuple(_iter_excluded_prefixes(listing, job))
    paths = [
        path
        for path in listing.matched_paths
        if not path.startswith(excluded_prefixes)
        and not _HIDDEN_PATH_PATTERN.search(path)
        and not _METADATA_FILE_PATTERN.fullmatch(posixpath.basename(path))
    ]
    file_types = {path: get_file_type(path) for path in _filter_saved_datasets(listing, paths)}
    file_types = {
        path: file_type
        for path, file_type in file_types.items()
        if file_type.suffix not in BINARY_SUFFIXES
    }
    input_format = job.input.input_format
    reads_text = job.packing is None or job.packing.task == "text"
    is_source_tree = (
        reads_text
        and (input_format == "text" or not (input_format or _has_train_records(file_types)))
        and _is_source_tree(listing, file_types)
    )
    if not is_source_tree:
        has_records = any(
            (input_format or file_type.format or "text") != "text"
            for file_type in file_types.values()
        )
        file_types = {
            path: file_type
            for path, file_type in file_types.items()
            if not _UNDERSCORE_PATH_PATTERN.search(path)
            and not (has_records and _DOCUMENTATION_FILE_PATTERN.search(path))
        }
        _check_delta_logs(listing, list(file_types))
    formats = {
        path: file_format
        for path, file_type in file_types.items()
        if (
            file_format := input_format
            or (_get_source_tree_format(file_type) if is_source_tree else file_type.format)
        )
    }
    _check_unknown_bytes(listing, file_types, formats)
    return formats, is_source_tree


def select_files(listing: Listing, job: JobConfig) -> FileSelection:
    if listing.is_single_file:
        (path,) = listing.matched_paths
        file_type = get_file_type(path)
        default_format = "text" if file_type.is_source_code else file_type.format
        file_format = job.input.input_format or default_format
        return FileSelection({path: file_format} if file_format else {}, {}, set())

    formats: dict[str, InputFormat]
    if shard_paths := _list_output_shards(listing):
        formats = {path: "arrow" if path.endswith(".arrow") else "parquet" for path in shard_paths}
        is_source_tree = False
    else:
        formats, is_source_tree = _select_formats(listing, job)
    dictionary_directories = _find_directories_with(listing, "dataset_dict.json")
    labels = dataset_splits.label_paths(list(formats), dictionary_directories)
    split, display_location = job.input.input_split, storage.redact_uri(listing.location)
    text_paths = {path for path, file_format in formats.items() if file_format == "text"}
    if split and split != "train":
        split_paths = dataset_splits.find_split_paths(labels, split, display_location)
        held_out_paths = formats.keys() - split_paths
    else:
        if is_source_tree:
            labels = {path: label for path, label in labels.items() if path not in text_paths}
        if split and labels:  # raises if there are splits, but no train split
            dataset_splits.find_split_paths(labels, split, display_location)
        held_out_paths = dataset_splits.find_held_out_paths(labels, text_paths)
    if shard_paths and not split:
        return FileSelection(formats, {}, held_out_paths)
    if not is_source_tree:
        _check_copies(
            listing, {path: formats[path] for path in formats if path not in held_out_paths}
        )
    held_out_splits = {
        path: labels[path].name if path in labels else "train" for path in held_out_paths
    }
    return FileSelection(formats, held_out_splits, set(), is_source_tree)
