"""Finds the input files of an earlier phase among those of a job, by their content.

Names only break ties, so a source can be renamed or moved, and a new source can reuse some files.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from distpack import storage
from distpack.config import InputConfig, JobConfig, PackingConfig, Source
from distpack.config.conversion import serialize_config
from distpack.corpus import signatures
from distpack.corpus.files import Corpus
from distpack.corpus.input_splits import InputFile
from distpack.corpus.source_settings import apply_source_settings
from distpack.errors import DistpackError
from distpack.formats.phases import Phase
from distpack.stages.pack.history import InputMatches

type _Copies = dict[int, dict[str, int]]  # the indices of identical files, by source and name
_FIM_SETTINGS = ("fim_rate", "fim_spm_rate", "fim_length", "seed")  # they determine the examples


def _get_size(signature: str) -> int:
    return int(signature.split()[0])


def _remove_time(signature: str) -> str:
    return " ".join(signature.split()[::2])


class _ContentIndex:
    """Looks up the files of a phase. A file is hashed only if no cheaper key identifies it."""

    def __init__(self, phase: Phase, content_hashes: dict[str, str]) -> None:
        self._content_hashes = content_hashes  # of the job's files, by location
        self._hashed_sizes = {_get_size(f.signature) for f in phase.files if f.content_hash}
        self._copies: dict[object, _Copies] = defaultdict(lambda: defaultdict(dict))
        for index, file in enumerate(phase.files):
            keys = [file.version, (file.signature, file.version), _remove_time(file.signature)]
            for key in (*keys, file.content_hash or file.signature):
                self._copies[key][file.source_index][file.name] = index

    def _iter_keys(self, file: InputFile) -> Iterator[object]:
        if not storage.is_local(file.location):
            yield file.version
        elif file.size <= 2 * signatures.SIGNATURE_EDGE_BYTES:
            yield _remove_time(file.signature)
        else:
            yield file.signature, file.version
        if file.size in self._hashed_sizes:
            if file.location not in self._content_hashes:
                offsets = signatures.list_segment_offsets(file)
                hashes = (signatures.hash_segment(file.location, offset) for offset in offsets)
                self._content_hashes[file.location] = signatures.combine_segment_hashes(hashes)
            yield self._content_hashes[file.location]
        yield file.signature  # a key only of the files that have no content hash

    def find_copies(self, file: InputFile) -> _Copies:
        return next(filter(None, map(self._copies.get, self._iter_keys(file))), {})


def _restore_job(phase: Phase, job: JobConfig) -> JobConfig:
    """Return `job` with the sources and the input and packing settings of `phase`."""
    entries = [{**entry, "path": []} for entry in phase.settings["sources"]]
    return msgspec.structs.replace(
        job,
        sources=msgspec.convert(entries, tuple[Source, ...]),
        input=msgspec.convert(phase.settings, InputConfig),
        packing=msgspec.convert(phase.settings, PackingConfig),
    )


def _list_source_settings(job: JobConfig) -> list[dict[str, Any]]:
    settings = []
    for source in job.sources:
        source_job = apply_source_settings(job, source)
        assert source_job.packing
        values = serialize_config(source_job.input) | serialize_config(source_job.packing)
        values["has_rows"] = source_job.packing.has_rows
        overrides = {"text_field": source.text_field, "fim_rate": source.fim_rate}
        settings.append(values | {key: v for key, v in overrides.items() if v is not None})
    return settings


def _has_same_documents(file: InputFile, old: dict[str, Any], new: dict[str, Any]) -> bool:
    if file.format == "text":
        return old.get("text_delimiter") == new.get("text_delimiter")
    return old["text_field"] == new["text_field"] or {old["task"], new["task"]} != {"text"}


def _describe_token_layout(settings: dict[str, Any]) -> tuple[object, ...] | None:
    """Return what a document's token offsets depend on, or None if a budget never cuts one."""
    task = settings["task"]
    if task not in ("text", "tokens") or settings["overflow"] not in (None, "split"):
        return None
    has_examples = task == "text" and settings.get("fim_rate")
    fim_values = [settings.get(name) for name in _FIM_SETTINGS] if has_examples else None
    has_eos = task == "text" or bool(settings["eos"]) or not settings["has_rows"]
    markers = set(settings["allow_markers"])
    return task, settings.get("bos"), has_eos, bool(settings["separator"]), markers, fim_values


def _is_resumable(old: dict[str, Any], new: dict[str, Any]) -> bool:
    layout = _describe_token_layout(old)
    may_cut = bool(old["token_budget"] or old.get("after"))
    return may_cut and layout is not None and layout == _describe_token_layout(new)


def build_changed_input_error(source_name: str, label: str, cause: str) -> DistpackError:
    return DistpackError(
        f"Source {source_name!r} has changed since {label} was packed: {cause}. --after needs the "
        "same records, read in the same way. Restore them, and put new input in a source with "
        "another name."
    )


def match_phase_inputs(
    phase: Phase, label: str, corpus: Corpus, content_hashes: dict[str, str]
) -> InputMatches:
    """Match the files, and raise if a source that continues one of `phase` differs from it."""
    old_job, sources = _restore_job(phase, corpus.job), corpus.job.sources
    old_settings, new_settings = map(_list_source_settings, (old_job, corpus.job))
    old_indices = {source.name: index for index, source in enumerate(old_job.sources)}
    namesakes = [old_indices.get(source.name) for source in sources]
    all_copies = signatures.map_concurrently(
        _ContentIndex(phase, content_hashes).find_copies, corpus.files
    )
    matches = InputMatches([], {}, set())
    match_counts, found_indices = Counter[tuple[int, int]](), set[int]()
    unmatched_files: dict[int, list[tuple[InputFile, bool]]] = defaultdict(list)
    for file_index, (file, copies) in enumerate(zip(corpus.files, all_copies)):
        source_index = corpus.file_source_indices[file_index]
        namesake, is_matched = namesakes[source_index], False
        for old_source_index, indices_by_name in copies.items():
            if namesake not in (None, old_source_index) and old_source_index in namesakes:
                continue  # two sources that both continue have their own positions
            old, new = old_settings[old_source_index], new_settings[source_index]
            if not _has_same_documents(file, old, new):
                continue
            old_index = indices_by_name.get(file.name, next(iter(indices_by_name.values())))
            matches.file_pairs.append((file_index, old_index))
            match_counts[source_index, old_source_index] += 1
            is_matched |= namesake in (None, old_source_index)
            if namesake == old_source_index and old_index not in found_indices:
                found_indices.update(indices_by_name.values())
            if _is_resumable(old, new):
                matches.resumable_source_indices.add(source_index)
        if not is_matched:
            unmatched_files[source_index].append((file, namesake in copies))

    file_counts = Counter(corpus.file_source_indices)
    old_names = {(file.source_index, file.name) for file in phase.files}
    continued_pairs = [(index, old) for index, old in enumerate(namesakes) if old is not None]
    continued_pairs += [pair for pair, n in match_counts.items() if 2 * n >= file_counts[pair[0]]]
    for source_index, old_source_index in continued_pairs:
        matches.continued_sources.setdefault(source_index, old_source_index)
        for file, has_same_content in unmatched_files[source_index]:
            if has_same_content:
                cause = f"{file.name} is read with another text_field or text_delimiter"
            elif (old_source_index, file.name) in old_names:
                cause = f"{file.name} has been modified"
            elif old_source_index == namesakes[source_index]:
                cause = f"{file.name} is new"
            else:
                continue
            raise build_changed_input_error(sources[source_index].name, label, cause)
    for old_index, old_file in enumerate(phase.files):
        if old_file.source_index in namesakes and old_index not in found_indices:
            name = old_job.sources[old_file.source_index].name
            raise build_changed_input_error(name, label, f"{old_file.name} is missing")
    return matches
