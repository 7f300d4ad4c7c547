"""Lists the files of each source and divides them into input splits.

Input splits depend only on the input, and never on the number of workers.
"""

import os
import posixpath
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

import xxhash

from distpack import storage
from distpack.config import InputConfig, JobConfig, Source
from distpack.corpus import signatures
from distpack.corpus.conditions import parse_condition
from distpack.corpus.directories import FileSelection, select_files
from distpack.corpus.file_formats import ARCHIVE_SUFFIXES, FORMATS_BY_SUFFIX, get_file_type
from distpack.corpus.input_splits import FileRange, InputFile, InputSplit
from distpack.corpus.kept_splits import KeptSplit
from distpack.corpus.listing import Listing, get_relative_path, list_input
from distpack.corpus.reader_revisions import get_reader_revision
from distpack.corpus.source_settings import apply_source_settings
from distpack.corpus.text_files import parse_delimiter
from distpack.errors import DistpackError

_COMPRESSION_RATIO = 3
INPUT_SPLIT_BYTES = 16 << 20
# The size of an input split depends on its offset in the source, and never on the source's total.
# After this many, they are larger, which bounds the driver's memory.
_SMALL_INPUT_SPLIT_COUNT = 100_000
_LARGE_INPUT_SPLIT_FACTOR = 16
# After the first few input splits, about one in four starts at a file that its name selects. Adding
# or resizing a file then moves the boundaries only up to the next such file.
_UNANCHORED_INPUT_SPLIT_COUNT = 16
_INPUT_SPLITS_PER_ANCHOR = 4
_FILE_OPEN_COST_BYTES = 16 << 10  # opening a file costs as much as reading this many bytes

type _ListedFile = tuple[Listing, FileSelection, str, str]  # with its path there, and its name


def _is_anchor(file_range: FileRange, probability: float) -> bool:
    name = posixpath.basename(file_range.file.name).encode(errors="surrogateescape")
    return file_range.start == 0 and xxhash.xxh3_64_intdigest(name) < probability * 2**64


def _group_file_ranges(
    files: Iterable[tuple[int, InputFile]], base_bytes: int
) -> Iterator[list[FileRange]]:
    """Divide the large files of one source by byte range, and group the small ones."""
    group: list[FileRange] = []
    group_cost = source_offset = 0
    for file_index, file in files:
        is_large = source_offset > _SMALL_INPUT_SPLIT_COUNT * base_bytes
        target_bytes = base_bytes * (_LARGE_INPUT_SPLIT_FACTOR if is_large else 1)
        has_anchors = source_offset > _UNANCHORED_INPUT_SPLIT_COUNT * base_bytes
        source_offset += file.size + _FILE_OPEN_COST_BYTES
        is_splittable = file.format in ("json", "parquet") and not file.compression
        range_count = max(round(file.size / target_bytes), 1) if is_splittable else 1
        for range_index in range(range_count):
            start = file.size * range_index // range_count
            end = file.size * (range_index + 1) // range_count
            file_range = FileRange(file_index, file, start, end)
            cost = file_range.size * (4 if file.compression else 1) + _FILE_OPEN_COST_BYTES
            anchor_probability = cost / target_bytes / _INPUT_SPLITS_PER_ANCHOR
            is_full = group_cost + cost > target_bytes
            if group and (is_full or (has_anchors and _is_anchor(file_range, anchor_probability))):
                yield group
                group, group_cost = [], 0
            group.append(file_range)
            group_cost += cost
    if group:
        yield group


def _build_no_data_error(source: Source, skipped_names: list[str]) -> DistpackError:
    archive_names = [
        name for name in skipped_names if get_file_type(name).suffix in ARCHIVE_SUFFIXES
    ]
    remedy = (
        f"Extract {archive_names[0]} first."
        if archive_names
        else f"Name the format with --input-format, or use one of these suffixes: "
        f"{' '.join(FORMATS_BY_SUFFIX)}. A hidden file is read only if it is named as an input."
    )
    return DistpackError(
        f"Source {source.name!r} has no data file of a known format (it has "
        f"{', '.join(skipped_names[-3:]) or 'none'}). {remedy}"
    )


class Corpus:
    """The job's input files, indexed across all sources, and the files that are not read.

    Attributes:
        held_out_files: For each source, the files of the splits that are not read.
        held_out_names: The names of those files, by split.
        kept_splits: For each source, its input splits with their removals, once those are known.
        skipped_file_names: The names of the files that are hidden, or are not data.
        source_tree_locations: The inputs that are read as source trees.
        hub_locations: The inputs on the Hugging Face Hub, each with the commit that is read.
    """

    def __init__(self, job: JobConfig) -> None:
        self.job = job
        self.files: list[InputFile] = []
        self.file_source_indices: list[int] = []
        self.held_out_files: list[list[InputFile]] = []
        self.held_out_names: dict[str, list[str]] = {}
        self.kept_splits: list[list[KeptSplit]] = []
        self.skipped_file_names: list[str] = []
        self.source_tree_locations: list[str] = []
        self.hub_locations: list[str] = []
        self._conditions = [
            tuple(map(parse_condition, job.input.filter + source.filter)) for source in job.sources
        ]
        paths = [path for source in job.sources for path in source.path]
        listings = iter(signatures.map_concurrently(list_input, paths))
        for source_index, source in enumerate(job.sources):
            files = self._select_source_files(source, [next(listings) for _ in source.path])
            self.files += files
            self.file_source_indices += [source_index] * len(files)
            if source.text_delimiter and not any(file.format == "text" for file in files):
                raise DistpackError(
                    f"text_delimiter divides text files, and source {source.name!r} has none. "
                    "Omit it, or add input_format: text."
                )
        if job.input.text_delimiter and not any(file.format == "text" for file in self.files):
            raise DistpackError(
                "--text-delimiter divides text files, and the input has none. Omit it, or pass "
                "--input-format text."
            )
        text_fields = {source.text_field or job.input.text_field for source in job.sources}
        if "text" not in text_fields and all(file.format == "text" for file in self.files):
            raise DistpackError(
                f"--text-field selects {min(text_fields)!r}, but every input file, such as "
                f"{self.files[0].name}, is read as plain text and has no fields. Name the format "
                "of its records with --input-format, or omit --text-field."
            )

    @staticmethod
    def _read_file_identity(
        input_config: InputConfig, delimiter: str | None, text_field: str, item: _ListedFile
    ) -> InputFile:
        listing, selection, path, name = item
        entry, file_format = listing.entries[path], selection.formats[path]
        edges, version = signatures.read_edges(entry), signatures.format_version(entry)
        if not entry.version:  # a remote listing has no ETags
            version = signatures.read_version(entry.location)
        file_type = get_file_type(path)
        # `.jl` is the suffix of both Julia and JSON Lines, and no Julia file starts with a brace.
        is_ambiguous = file_type.suffix == ".jl" and not input_config.input_format
        if (
            is_ambiguous
            and (file_type.compression or not edges or edges.startswith(b"{"))
            and entry.size
        ):
            raise DistpackError(
                f"{storage.redact_uri(entry.location)} may be JSON Lines or Julia source code. "
                "Pass --input-format json or --input-format text."
            )
        file = InputFile(
            entry.location,
            name,
            entry.size,
            signatures.compute_signature(entry, edges, version),
            file_format,
            file_type.compression,
            version,
            text_delimiter=delimiter if file_format == "text" else None,
            is_validation=path in selection.validation_paths,
        )
        if signatures.get_version_size(version) != entry.size:
            raise signatures.build_changed_error(file)
        return file._replace(reader_revision=get_reader_revision(file, edges, text_field))

    def _select_source_files(self, source: Source, listings: list[Listing]) -> list[InputFile]:
        source_job = apply_source_settings(self.job, source)
        delimiter = source_job.input.text_delimiter
        delimiter = None if delimiter is None else parse_delimiter(delimiter)
        roots = [storage.get_path(listing.root).lstrip("/") for listing in listings]
        common_root_length = len(os.path.commonpath(roots) if roots else "")
        # By location. A file that any input selects is read, and read once.
        selected_items: dict[str, _ListedFile] = {}
        held_out_items: dict[str, _ListedFile] = {}
        skipped_names: dict[str, str] = {}
        for listing in listings:
            if get_relative_path(listing.root, self.job.output) is not None:
                raise DistpackError(
                    f"The input {storage.redact_uri(listing.location)} is inside the output "
                    f"directory {storage.redact_uri(self.job.output)}. Choose another directory "
                    "with -o."
                )
            if signatures.is_on_hub(listing.location):
                self.hub_locations.append(storage.redact_uri(listing.location))
            selection = select_files(listing, source_job)
            if selection.is_source_tree:
                self.source_tree_locations.append(storage.redact_uri(listing.location))
            for path in listing.matched_paths:
                location = listing.entries[path].location
                name = storage.get_path(location).lstrip("/")[common_root_length:].lstrip("/")
                if path in selection.held_out_splits:
                    held_out_items[location] = listing, selection, path, name
                elif path in selection.formats:
                    selected_items.setdefault(location, (listing, selection, path, name))
                else:
                    skipped_names[location] = name
        for location in selected_items:
            held_out_items.pop(location, None)
            skipped_names.pop(location, None)
        if not selected_items:
            raise _build_no_data_error(source, list(skipped_names.values()))
        self.skipped_file_names += skipped_names.values()
        for _, selection, path, name in held_out_items.values():
            self.held_out_names.setdefault(selection.held_out_splits[path], []).append(name)
        text_field = source.text_field or self.job.input.text_field
        read_identity = partial(self._read_file_identity, source_job.input, delimiter, text_field)
        read_identities = partial(signatures.map_concurrently, read_identity)
        evaluation_items = list(held_out_items.values()) if self.job.training else []
        self.held_out_files.append(read_identities(evaluation_items))
        return read_identities(list(selected_items.values()))

    @property
    def size(self) -> int:
        """The total size of the files in bytes, before decompression."""
        return sum(file.size for file in self.files)

    @property
    def validation_file_indices(self) -> tuple[int, ...]:
        """The files whose documents are all in the validation split."""
        return tuple(index for index, file in enumerate(self.files) if file.is_validation)

    def estimate_uncompressed_bytes(self) -> int:
        return sum(
            file.size * (_COMPRESSION_RATIO if file.compression or file.format == "parquet" else 1)
            for file in self.files
        )

    def build_source_splits(self, target_bytes: int | None = None) -> list[list[InputSplit]]:
        """Return the input splits of each source. `kept_splits` overrides `target_bytes`."""
        if self.kept_splits:
            return [[item.input_split for item in items] for items in self.kept_splits]
        files_by_source: list[list[tuple[int, InputFile]]] = [[] for _ in self.job.sources]
        for file_index, source_index in enumerate(self.file_source_indices):
            files_by_source[source_index].append((file_index, self.files[file_index]))
        return [
            [
                self.build_input_split(source_index, file_ranges)
                for file_ranges in _group_file_ranges(files, target_bytes or INPUT_SPLIT_BYTES)
            ]
            for source_index, files in enumerate(files_by_source)
        ]

    def build_input_splits(self, target_bytes: int | None = None) -> list[InputSplit]:
        return list(chain.from_iterable(self.build_source_splits(target_bytes)))

    def build_input_split(self, source_index: int, file_ranges: list[FileRange]) -> InputSplit:
        source, input_config = self.job.sources[source_index], self.job.input
        text_field = source.text_field or input_config.text_field
        content = [
            (file.name, file.signature, file.format, start, end, *file.get_read_options())
            for _, file, start, end in file_ranges
        ]
        conditions = self._conditions[source_index]
        input_split = InputSplit(source_index, text_field, tuple(file_ranges), "", conditions)
        key_parts = source.name, text_field, input_config.skip_bad, content
        key = storage.compute_fingerprint(*key_parts, *input_split.get_selection_key())
        return input_split._replace(key=key)
