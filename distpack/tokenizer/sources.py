"""Resolves a tokenizer name (a file, a directory or `ID[@REVISION]`) to the files that it has."""

import json
import logging
import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from distpack import storage
from distpack.errors import DistpackError

logger = logging.getLogger(__name__)

TEMPLATE_DIRECTORY = "additional_chat_templates"
CONFIG_FILE_NAMES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
)
VOCABULARY_PATTERNS = (
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "*tekken*.json",
    "*.model",
    "*.model.v[0-9]*",
    "*.tiktoken",
)
_HUB_PATTERNS = (
    "tokenizer.json",
    *CONFIG_FILE_NAMES,
    "generation_config.json",
    "processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATE_DIRECTORY}/*.jinja",
)
_HUB_NAME_PATTERN = re.compile(r"(?P<repo_id>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\S+))?")


def is_vocabulary_file(file_name: str) -> bool:
    """Return whether `file_name` is a vocabulary that must be converted to a `tokenizer.json`."""
    return any(fnmatchcase(file_name, pattern) for pattern in VOCABULARY_PATTERNS)


@dataclass(frozen=True)
class TokenizerSource:
    """A directory of tokenizer files. `selected_file_name` is set if the user named one file."""

    display_name: str
    directory: str
    selected_file_name: str | None = None
    hub_revision: str | None = None  # ID@COMMIT

    def list_file_names(self, *subdirectory: str) -> list[str]:
        return sorted(storage.list_file_sizes(storage.join_location(self.directory, *subdirectory)))

    def read_bytes(self, file_name: str) -> bytes | None:
        return storage.read_bytes_or_none(storage.join_location(self.directory, file_name))

    def read_text(self, file_name: str) -> str | None:
        data = self.read_bytes(file_name)
        try:
            return None if data is None else data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.build_read_error(file_name, error) from None

    def read_config(self, file_name: str) -> dict[str, Any]:
        """Return the JSON object in `file_name`, which is empty if the file is absent."""
        try:
            return dict(json.loads(self.read_text(file_name) or "{}"))
        except (TypeError, ValueError) as error:
            raise self.build_read_error(file_name, error) from None

    def build_read_error(self, file_name: str, cause: object) -> DistpackError:
        return DistpackError(
            f"The tokenizer files of {self.display_name!r} cannot be read: {file_name}: {cause}. "
            "Save them again with save_pretrained()."
        )


def _download_snapshot(repo_id: str, revision: str | None) -> str:
    """Return a local directory with every tokenizer file of one commit of `repo_id`.

    Only the commit's file listing can show that a file is absent; a failed request cannot.
    """
    import huggingface_hub as hub
    from huggingface_hub.errors import CachedRepoTreeNotFoundError
    from huggingface_hub.utils import disable_progress_bars

    def download_files(revision: str | None, patterns: list[str], *excluded: str) -> str:
        with disable_progress_bars():
            return hub.snapshot_download(
                repo_id, revision=revision, allow_patterns=patterns, ignore_patterns=list(excluded)
            )

    directory = download_files(revision, list(_HUB_PATTERNS))
    commit = os.path.basename(directory)
    if not hub.is_offline_mode():
        try:
            hub.get_cached_repo_tree(repo_id, revision=commit)
        except CachedRepoTreeNotFoundError:
            raise OSError("the Hub did not list its files, and the cache may lack some") from None
    if not os.path.exists(os.path.join(directory, "tokenizer.json")):
        download_files(commit, list(VOCABULARY_PATTERNS), "*/*")
    return directory


def resolve_source(name: str) -> TokenizerSource:
    location, display_name = storage.normalize_location(name), storage.redact_uri(name)
    file_type = storage.get_file_type(location)
    if file_type == "directory":
        return TokenizerSource(display_name, location)
    if file_type == "file":
        file_name = os.path.basename(storage.get_path(location))
        selected_file_name = None if file_name in CONFIG_FILE_NAMES else file_name
        return TokenizerSource(display_name, storage.get_parent(location), selected_file_name)
    hub_name = _HUB_NAME_PATTERN.fullmatch(name)
    if not hub_name or name.endswith(".json") or is_vocabulary_file(os.path.basename(name)):
        raise DistpackError(
            f"Found no tokenizer.json for {display_name!r}: the path does not exist. Pass that "
            "file, a directory that contains it, or the id of a Hub model."
        )
    repo_id = hub_name["repo_id"]
    try:
        directory = _download_snapshot(repo_id, hub_name["revision"])
    except Exception as error:  # the Hub client also raises the errors of its HTTP library
        cause = " ".join(str(error).split()[:60]) or type(error).__name__
        raise DistpackError(
            f"The tokenizer {name!r} is not a file or directory, and downloading it from the "
            f"Hugging Face Hub failed ({cause}). Check the name and the connection, or download "
            "the tokenizer and pass its directory."
        ) from None
    hub_revision = f"{repo_id}@{os.path.basename(directory)}"
    logger.info("Resolved the tokenizer %s to %s.", name, hub_revision)
    return TokenizerSource(display_name, directory, hub_revision=hub_revision)
