"""Reads the reference records of `decontaminate`, and stores their words for the workers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from distpack import storage
from distpack.config import InputConfig, JobConfig, Source, TrainingConfig
from distpack.corpus import tables
from distpack.corpus.arrow_values import is_binary_type, iter_nested_types
from distpack.corpus.blocks import ALL_FIELDS
from distpack.corpus.files import Corpus
from distpack.corpus.input_splits import FileRange, InputFile, InputSplit
from distpack.corpus.reader import InputSplitReader, RecordParser
from distpack.curation.ngram_index import (
    MIN_REFERENCE_WORDS,
    NgramIndex,
    build_ngram_index,
    get_min_length,
)
from distpack.curation.words import extract_words, split_words
from distpack.errors import DistpackError
from distpack.formats.curation import FrequentMatch, ReferenceFileSummary
from distpack.formats.intermediate_file import read_small_file, write_small_file
from distpack.kernels.ragged import Ragged, lengths_to_offsets
from distpack.kernels.text_array import TextArray
from distpack.stages.curation.contents import iter_strings
from distpack.stages.curation.reference_csv import read_reference_rows

_EXAMPLE_CHARACTERS = 100
_JOINED_LINES = -1  # the record index of the text that joins all lines of a text file
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())


@contextmanager
def _omit_input_remedies() -> Iterator[None]:
    """Remove the options that apply only to the job's input from the messages of errors."""
    try:
        yield
    except DistpackError as error:
        message = str(error).replace(", or pass --skip-bad", "")
        error.args = (message.replace("Name the format with --input-format, or use", "Use"),)
        raise


@_omit_input_remedies()
def list_reference_files(job: JobConfig) -> list[InputFile]:
    """Return the data files of `decontaminate`, of every split."""
    if not job.input.decontaminate:
        return []
    reference_job = msgspec.structs.replace(
        job,
        sources=(Source("--decontaminate", job.input.decontaminate),),
        input=InputConfig(),
        training=TrainingConfig(),  # with which a corpus lists the splits other than train
        packing=None,
    )
    corpus = Corpus(reference_job)
    return sorted(corpus.files + corpus.held_out_files[0], key=lambda file: file.name)


def _has_strings(data_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(data_type):
        return _has_strings(data_type.value_type)
    nested_types = iter_nested_types(getattr(data_type, "storage_type", data_type))
    return is_binary_type(data_type) or any(item in _STRING_TYPES for item in nested_types)


def _iter_records(file: InputFile) -> Iterator[tuple[int, Any]]:
    """Yield the index and the values of each record. Each line of a text file is one."""
    if file.format in ("csv", "tsv"):
        yield from enumerate(read_reference_rows(file))
        return
    fields: tuple[str, ...] = (ALL_FIELDS,)
    if file.format == "text":
        file = file._replace(text_delimiter="\n")
    elif file.format != "json" and (schema := tables.read_schema_or_none(file)):
        fields = tuple(field.name for field in schema if _has_strings(field.type)) or fields
    input_split = InputSplit(0, "", (FileRange(0, file, 0, file.size),), "")
    with _omit_input_remedies():
        for batch in InputSplitReader(input_split, RecordParser(fields, lambda *row: row), False):
            yield from zip(batch.record_indices.tolist(), batch.items)


def _iter_texts(file: InputFile) -> Iterator[tuple[int, bytes]]:
    """Yield each reference text with its record index, and at least one text for each record.

    The lines of a text file are followed by their concatenation, for the n-grams that span lines.
    """
    lines = []
    for record_index, record in _iter_records(file):
        texts = list(iter_strings(record, MIN_REFERENCE_WORDS)) or [b""]
        yield from ((record_index, text) for text in texts)
        if file.format == "text":
            lines += texts
    if len(lines) > 1:
        yield _JOINED_LINES, b"\n".join(lines)


class StoredReferences(NamedTuple):
    """A uint64 file: each text's word count, each text's file index, and then the word hashes."""

    directory: str
    name: str
    text_count: int
    file_count: int
    ngram_length: int


@lru_cache(1)
def load_ngram_index(stored: StoredReferences) -> NgramIndex:
    """Return the index, which the tasks of one process share and never modify."""
    values = np.frombuffer(read_small_file(stored.directory, stored.name), np.uint64)
    lengths, file_indices, words = np.split(values, [stored.text_count, 2 * stored.text_count])
    offsets = lengths_to_offsets(lengths.astype(np.int64))
    return build_ngram_index(Ragged(words, offsets), file_indices, stored.ngram_length)


class References:
    """The strings of all reference records. An entry is the position of a word among theirs."""

    def __init__(self, files: list[InputFile], ngram_length: int) -> None:
        texts, origins = [], []
        for file_index, file in enumerate(files):
            for record_index, text in _iter_texts(file):
                texts.append(text)
                origins.append((file_index, record_index))
        self._texts, self._ngram_length = TextArray.from_texts(texts), ngram_length
        self._file_indices, self._record_indices = np.array(origins, np.int64).reshape(-1, 2).T
        self._words = split_words(self._texts)
        self.file_names = [file.name for file in files]
        self.summaries = [self._summarize_file(index) for index in range(len(files))]
        if self._words.lengths.max(initial=0) < get_min_length(ngram_length):
            raise DistpackError(
                f"--decontaminate can match nothing: no record of {self.file_names[0]} or of any "
                f"other reference file has a string of {get_min_length(ngram_length)} or more "
                "words. Name other files, or lower --decontaminate-ngram."
            )
        self._values = np.concatenate(
            [self._words.lengths, self._file_indices, self._words.flat.view(np.int64)]
        )
        content_hash = xxhash.xxh3_128_hexdigest(self._values.data)
        self.fingerprint = storage.compute_fingerprint(content_hash, len(texts), ngram_length)

    def _summarize_file(self, file_index: int) -> ReferenceFileSummary:
        start, end = np.searchsorted(self._file_indices, [file_index, file_index + 1])
        end -= np.count_nonzero(self._record_indices[start:end] == _JOINED_LINES)
        record_indices = self._record_indices[start:end]
        is_usable = np.diff(self._words.offsets[start : end + 1]) >= get_min_length(
            self._ngram_length
        )
        is_too_short = ~np.isin(record_indices, record_indices[is_usable])
        short_indices = record_indices[is_too_short]
        example_indices = start + np.flatnonzero(np.isin(record_indices, short_indices[:1]))
        example = max((self._texts[index] for index in example_indices), key=len, default=b"")
        return ReferenceFileSummary(
            self.file_names[file_index],
            len(np.unique_values(record_indices)),
            len(np.unique_values(short_indices)),
            example.decode()[:_EXAMPLE_CHARACTERS],
        )

    def write_words(self, directory: str) -> StoredReferences:
        name = write_small_file(directory, ".references", self._values.tobytes())
        counts = len(self._texts), len(self.file_names)
        return StoredReferences(directory, name, *counts, self._ngram_length)

    def locate_entries(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the file index and the record index of each entry."""
        text_indices = np.searchsorted(self._words.offsets, entries, "right") - 1
        # The words of joined lines repeat those of the lines, which directly precede them.
        is_joined = self._record_indices[text_indices] == _JOINED_LINES
        line_entries = entries.astype(np.int64) - is_joined * self._words.lengths[text_indices]
        text_indices = np.searchsorted(self._words.offsets, line_entries, "right") - 1
        return self._file_indices[text_indices], self._record_indices[text_indices]

    def describe_match(self, entry: int, document_count: int) -> FrequentMatch:
        text_index = np.searchsorted(self._words.offsets, entry, "right") - 1
        first_word_index = entry - int(self._words.offsets[text_index])
        (file_index,), (record_index,) = self.locate_entries(np.array([entry]))
        return FrequentMatch(
            extract_words(self._texts[text_index], first_word_index, self._ngram_length),
            self.file_names[file_index],
            int(record_index),
            document_count,
        )
