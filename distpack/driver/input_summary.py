"""Formats the summary lines about the files that a job does not read."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate

from distpack.corpus.files import Corpus
from distpack.runtime.progress import format_count

_MAX_LISTED_FILES = 10


def _iter_directory_prefixes(name: str) -> Iterator[str]:
    return accumulate(f"{component}/" for component in name.split("/")[:-1])


def _format_names(names: Iterable[str], used_directories: set[str]) -> str:
    """Name every outermost directory that is not in `used_directories`, and the first files."""
    directory_counts, file_names = Counter[str](), []
    for name in names:
        prefixes = (item for item in _iter_directory_prefixes(name) if item not in used_directories)
        if directory := next(prefixes, None):
            directory_counts[directory] += 1
        else:
            file_names.append(name)
    items = [f"{name} ({format_count(count, 'file')})" for name, count in directory_counts.items()]
    unlisted_count = len(file_names) - _MAX_LISTED_FILES
    suffix = f" and {unlisted_count:,} more (see run.json)" if unlisted_count > 0 else ""
    return ", ".join(items + file_names[:_MAX_LISTED_FILES]) + suffix


def iter_input_lines(corpus: Corpus) -> Iterator[str]:
    for location in corpus.source_tree_locations:
        yield f"Read as a source tree, with each file as text: {location}"
    if not corpus.held_out_names and not corpus.skipped_file_names:
        return
    used_directories = {
        prefix for file in corpus.files for prefix in _iter_directory_prefixes(file.name)
    }
    for split, names in sorted(corpus.held_out_names.items()):
        listed_names = _format_names(names, used_directories)
        yield f"Not read, as the split {split!r} (see --input-split): {listed_names}"
    if corpus.skipped_file_names:
        for names in corpus.held_out_names.values():
            used_directories.update(*map(_iter_directory_prefixes, names))
        listed_names = _format_names(corpus.skipped_file_names, used_directories)
        yield f"Skipped, as hidden, not data or of unknown format: {listed_names}"
