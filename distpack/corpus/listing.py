"""Expands one input, which is a file, a directory or a glob, into a listing of files."""

import glob
import os
import posixpath
import re
from itertools import takewhile
from typing import NamedTuple

from distpack import storage
from distpack.corpus.signatures import is_on_hub
from distpack.errors import DistpackError

_WILDCARD_PATTERN = re.compile(r"[*?[]")
_HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Listing(NamedTuple):
    """The files under the directory `root`, by relative path, and those that the input matches."""

    location: str
    root: str
    entries: dict[str, storage.FileEntry]
    matched_paths: list[str]
    is_single_file: bool = False

    def get_location(self, relative_path: str) -> str:
        return storage.join_location(self.root, relative_path)


def _compile_glob(pattern: str) -> re.Pattern[str]:
    """Return a regex for the paths that match `pattern` or are under a directory that does.

    Hidden files match too, so that they can be reported as skipped.
    """
    regex = "|".join(
        glob.translate(alternative, recursive=True, include_hidden=True, seps="/")
        for alternative in (pattern, f"{pattern}/**")
    )
    # `glob.translate` lets a negated class such as `[!_]` match the path separator.
    return re.compile(re.sub(r"(?<!\\)\[\^(?!/\])", "(?!/)[^", regex))


def _format_missing_input_message(input_path: str, location: str) -> str:
    message = f"There is no file at {storage.redact_uri(location)}. Check the path."
    if _HUB_NAME_PATTERN.fullmatch(input_path) and not os.path.exists(input_path.split("/")[0]):
        message += f" For a data set on the Hugging Face Hub, pass hf://datasets/{input_path}."
    return message


def list_input(input_path: str) -> Listing:
    location = storage.normalize_location(input_path)
    if is_on_hub(location):
        from distpack.storage.hub import pin_revision

        with storage.convert_os_errors(location, "list"):
            location = pin_revision(location)
    entries, root_path, regex = storage.list_files(location), storage.get_path(location), None
    is_single_file = bool(entries) and entries[0].location == location
    if is_single_file:
        root_path = posixpath.dirname(root_path)
    elif not entries and _WILDCARD_PATTERN.search(root_path):
        regex = _compile_glob(root_path)
        names = takewhile(lambda name: not _WILDCARD_PATTERN.search(name), root_path.split("/"))
        root_path = "/".join(names) or "/"
        entries = storage.list_files(storage.replace_path(location, root_path))
    prefix = root_path.rstrip("/") + "/"
    entries_by_path = {
        storage.get_path(entry.location).removeprefix(prefix): entry for entry in entries
    }
    paths = [path for path in entries_by_path if not regex or regex.match(prefix + path)]
    if not paths:
        raise DistpackError(_format_missing_input_message(input_path, location))
    root = storage.replace_path(location, root_path)
    return Listing(location, root, entries_by_path, paths, is_single_file)


def _resolve_location(location: str) -> str:
    if storage.is_local(location):
        return os.path.realpath(location)
    return storage.redact_uri(location)


def get_relative_path(location: str, directory: str) -> str | None:
    """Return "" if `location` is `directory`, `a/b/` if it is inside it, and otherwise None."""
    prefix = _resolve_location(directory).rstrip("/") + "/"
    path = _resolve_location(location).rstrip("/") + "/"
    return path.removeprefix(prefix) if path.startswith(prefix) else None
