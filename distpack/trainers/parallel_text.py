"""Reads the sources' `parallel_text` files, which have the same sentences in each language."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from distpack import storage
from distpack.config import Source
from distpack.corpus.file_formats import FORMATS_BY_SUFFIX
from distpack.errors import DistpackError
from distpack.runtime.progress import format_count


def _describe_file(source: Source) -> str:
    location = storage.redact_uri(source.parallel_text or "")
    return f"parallel_text {location} of source {source.name!r}"


def _read_parallel_text(source: Source) -> list[str]:
    """Return the non-blank lines of the source's `parallel_text`."""
    location = source.parallel_text or ""
    description = _describe_file(source)
    if FORMATS_BY_SUFFIX.get(PurePosixPath(location).suffix.lower(), "text") != "text":
        raise DistpackError(f"{description} is not a text file. Save one sentence on each line.")
    try:
        text = storage.read_bytes(storage.normalize_location(location)).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise DistpackError(
            f"{description} is not valid UTF-8 at line {line_number}. Save it as uncompressed "
            "UTF-8 text."
        ) from None
    if not text.strip():
        raise DistpackError(f"{description} is empty. Save one sentence on each line.")
    return list(filter(str.strip, text.replace("\r\n", "\n").split("\n")))


def read_parallel_texts(sources: Sequence[Source]) -> list[list[str]]:
    """Return the sentences of each source, and require that their numbers are equal."""
    texts = list(map(_read_parallel_text, sources))
    for source, lines in zip(sources, texts):
        if len(lines) != len(texts[0]):
            raise DistpackError(
                f"{_describe_file(source)} has {format_count(len(lines), 'non-blank line')}, but "
                f"{_describe_file(sources[0])} has {len(texts[0]):,}. Save the same sentences in "
                "every file, one on each line."
            )
    return texts
