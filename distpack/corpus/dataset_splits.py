"""Recognizes the splits of a data set by the file and directory names that `datasets` uses."""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from distpack.errors import DistpackError

_SPLITS_BY_KEYWORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_WORD_SEPARATOR_PATTERN = re.compile(r"[-._ =0-9]+")
_SHARD_NAME_PATTERN = re.compile(r"(\w+)-\d{5}-of-\d{5}\b")


class SplitLabel(NamedTuple):
    """`split` is the split that a file belongs to, and `name` the spelling in its path."""

    split: str
    name: str
    directory: str  # contains the file or directory that has the name


def _find_keyword(name: str) -> str | None:
    """Return the last keyword, so that `training-data-test.jsonl` is a test file."""
    words = reversed(_WORD_SEPARATOR_PATTERN.split(name.lower()))
    stems = (word.removesuffix("set").removesuffix("data") for word in words)
    return next((stem for stem in stems if stem in _SPLITS_BY_KEYWORD), None)


def _iter_path_labels(
    path: str, dictionary_directories: set[str], sharded_directories: set[str]
) -> Iterator[SplitLabel]:
    """Yield the label of each component of `path` that names a split, outermost first."""
    directory = ""
    for component in path.split("/"):
        shard_match = _SHARD_NAME_PATTERN.match(component)
        name = shard_match[1] if shard_match else None
        if directory in dictionary_directories:
            name = component
        if name and directory in sharded_directories:
            yield SplitLabel(name, name, directory)
        elif keyword := _find_keyword(component):
            yield SplitLabel(_SPLITS_BY_KEYWORD[keyword], name or keyword, directory)
        elif directory in dictionary_directories:
            yield SplitLabel(component, component, directory)
        directory = posixpath.join(directory, component)


def _select_labels(candidates: dict[str, list[SplitLabel]]) -> dict[str, SplitLabel]:
    """Return each path's outermost label, unless that directory is itself divided into splits.

    `training_data/test.jsonl` is a test file if `training_data/train.jsonl` exists. Everything in
    a directory that is held out from a train split remains held out.
    """
    labels = {path: path_labels[0] for path, path_labels in candidates.items() if path_labels}
    has_train_split = any(label.split == "train" for label in labels.values())
    inner_candidates: dict[SplitLabel, dict[str, list[SplitLabel]]] = {}
    for path, label in labels.items():
        if label.split == "train" or not has_train_split:
            inner_candidates.setdefault(label, {})[path] = candidates[path][1:]
    for outer_label, group in inner_candidates.items():
        inner_labels = _select_labels(group)
        if {label.split for label in inner_labels.values()} > {"train"}:
            train_label = SplitLabel("train", "train", outer_label.directory)
            labels |= dict.fromkeys(group, train_label) | inner_labels
    return labels


def label_paths(paths: list[str], dictionary_directories: set[str]) -> dict[str, SplitLabel]:
    """Return the label of each of the relative `paths` that has one.

    `dictionary_directories` hold a `DatasetDict`. Beside its `train` directory, and beside a shard
    such as `train-00000-of-00002.parquet`, every other name is a split too, keyword or not.
    """
    sharded_directories = set()
    for path in paths:
        directory, name = posixpath.split(path)
        if (shard_match := _SHARD_NAME_PATTERN.match(name)) and shard_match[1] == "train":
            sharded_directories.add(directory)
        parent, name = posixpath.split(directory)
        if name == "train" and parent in dictionary_directories:
            sharded_directories.add(parent)
    return _select_labels(
        {
            path: list(_iter_path_labels(path, dictionary_directories, sharded_directories))
            for path in paths
        }
    )


def find_held_out_paths(labels: dict[str, SplitLabel], text_paths: set[str]) -> set[str]:
    """Return the paths in other splits than train, or none if there is no train split.

    A text file is often named after its topic, so it needs a train split in the same directory.
    """
    train_directories = {label.directory for label in labels.values() if label.split == "train"}
    train_directories |= {
        label.directory
        for directory in train_directories
        for label in _iter_path_labels(directory, set(), set())
        if label.split == "train"
    }
    return {
        path
        for path, label in labels.items()
        if label.split != "train"
        and (label.directory in train_directories if path in text_paths else train_directories)
    }


def find_split_paths(labels: dict[str, SplitLabel], split: str, display_location: str) -> set[str]:
    """Return the paths of the split that `--input-split` names."""
    paths = {path for path, label in labels.items() if split in (label.name, label.split)}
    paths = paths or {
        path for path, label in labels.items() if label.split == _SPLITS_BY_KEYWORD.get(split)
    }
    if not paths:
        names = ", ".join(sorted({label.name for label in labels.values()})) or "none"
        raise DistpackError(
            f"{display_location} has no split {split!r}; its splits are: {names}. "
            "Pass one of them to --input-split, or name the files to read."
        )
    return paths
