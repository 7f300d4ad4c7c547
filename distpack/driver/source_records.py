"""Reads the input records from which sequences were made, for `distpack inspect --records`.

An output names its input files only relative to their source, so the caller provides the inputs.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec
from msgspec import Struct

from distpack import storage
from distpack.config import (
    EncodingConfig,
    ExecutionConfig,
    InputConfig,
    JobConfig,
    Source,
    parse_field_map,
)
from distpack.corpus import signatures, tables
from distpack.corpus.files import Corpus
from distpack.corpus.input_splits import FileRange, InputFile
from distpack.corpus.json_files import parse_line
from distpack.corpus.reader import read_blocks
from distpack.errors import DistpackError
from distpack.formats.manifest import Manifest

type RecordKey = tuple[int, int]  # the index of a file in the manifest, and of a record in it

# The settings that determine which files are read, and how they are divided into records.
_READ_SETTINGS = ("text_field", "input_format", "input_split", "text_delimiter")


class _RunInfo(Struct):
    """The fields of `run.json` that identify each input file."""

    inputs: list[tuple[str, str]]  # the name and the signature
    versions: list[tuple[str, str | None]] = []


def get_source_settings(settings: dict[str, Any], source_index: int) -> dict[str, Any]:
    """Return a manifest's `settings`, overridden by those of one source."""
    overrides = settings["sources"][source_index]
    return settings | {name: value for name, value in overrides.items() if value is not None}


def _list_files(
    output: str, inputs: Sequence[str], settings: dict[str, Any], errors: list[DistpackError]
) -> list[InputFile]:
    """Return the files that a source with `settings` would read from each of `inputs`."""
    values = {name: settings[name] for name in _READ_SETTINGS if name in settings}
    configs = msgspec.convert(values, InputConfig), ExecutionConfig(), None, None
    files = []
    for path in inputs:
        try:
            files += Corpus(JobConfig((Source("records", (path,)),), output, *configs)).files
        except DistpackError as error:  # the path may belong to a source with other settings
            errors.append(error)
    return files


def _find_file(files: list[InputFile], run_info: _RunInfo, file_index: int) -> InputFile | None:
    """Return the file that has the name and the content of the job's input file `file_index`."""
    name, signature = run_info.inputs[file_index]
    for file in files:
        if not storage.get_path(file.location).endswith(f"/{name}"):
            continue
        if file.signature == signature:
            return file
        if run_info.versions:  # a copy has another modification time
            version, content_hash = run_info.versions[file_index]
            recorded_file = file._replace(version=version, content_hash=content_hash)
            if signatures.has_listed_content(recorded_file, file.version):
                return file
    return None


def list_parsed_fields(settings: dict[str, Any]) -> tuple[str, ...]:
    """Return the fields that the job read, by which readers find a header or a list of records."""
    if settings["task"] == "text":
        return (settings["text_field"],)
    if settings["task"] == "tokens":
        return ("input_ids",)
    from distpack.encoding.chat.conversations import ConversationParser

    field_map = parse_field_map(tuple(settings.get("field_map", ())))
    config = EncodingConfig(settings["task"], field_map=tuple(field_map.items()))
    return ConversationParser(config, settings["text_field"]).fields


def _iter_ranges(
    file: InputFile, fields: tuple[str, ...], record_indices: list[int]
) -> Iterator[tuple[FileRange, int, list[int]]]:
    """Yield the ranges to read, each with its first record and the `record_indices` that it has."""
    if file.format != "parquet" or "seq_lengths" in fields:  # a packed row has several records
        yield FileRange(0, file, 0, file.size), 0, record_indices
        return
    start = 0
    # Small row groups can have the same midpoint, and are then read together.
    for midpoint, groups in groupby(tables.read_row_groups(file), lambda group: group.midpoint):
        end = start + sum(group.row_count for group in groups)
        if indices := [index for index in record_indices if start <= index < end]:
            yield FileRange(0, file, midpoint, midpoint + 1), start, indices
        start = end


def _iter_records(
    file: InputFile, fields: tuple[str, ...], record_indices: list[int]
) -> Iterator[tuple[int, Any]]:
    """Yield each of the sorted `record_indices` with its record, in one pass over the file."""
    if file.format in ("parquet", "arrow") and (schema := tables.read_schema_or_none(file)):
        fields = (*schema.names, *fields)
    for file_range, start, indices in _iter_ranges(file, fields, record_indices):
        for block in read_blocks(file_range, fields):
            end = start + len(block.columns[0])
            for index in (index for index in indices if start <= index < end):
                record = block.get_raw_record(index - start)
                if isinstance(record, bytes):
                    record = parse_line(record) if file.format == "json" else record.decode()
                yield index, record
            if (start := end) > indices[-1]:
                break


def read_source_records(
    output_directory: str, manifest: Manifest, inputs: Sequence[str], keys: set[RecordKey]
) -> dict[RecordKey, Any]:
    """Return the records of `keys` whose files are among `inputs`, and raise if none is."""
    location = storage.join_location(output_directory, "run.json")
    if not (run_info := storage.read_json_or_none(location, _RunInfo)):
        raise DistpackError(
            f"{storage.redact_uri(location)} is missing or corrupt, and --records needs it to "
            "identify the input files. Copy it again."
        )
    files_by_source: dict[int, list[InputFile]] = {}
    records, errors = {}, list[DistpackError]()
    for file_index, file_keys in groupby(sorted(keys), itemgetter(0)):
        source_index = manifest.inputs[file_index].source
        settings = get_source_settings(manifest.settings, source_index)
        if source_index not in files_by_source:
            files_by_source[source_index] = _list_files(output_directory, inputs, settings, errors)
        if file := _find_file(files_by_source[source_index], run_info, file_index):
            record_indices = [record_index for _, record_index in file_keys]
            for index, record in _iter_records(file, list_parsed_fields(settings), record_indices):
                records[file_index, index] = record
    if keys and not records:
        name = manifest.inputs[min(keys)[0]].name
        raise DistpackError(
            f"--records has no unchanged copy of {name}, or of another input file of these rows. "
            f"{errors[0] if errors else 'Pass the inputs of the job, as it read them.'}"
        )
    return records
