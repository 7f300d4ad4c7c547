"""Gives each removed record its cause, and writes the removals that the reader applies.

A decision is an int64 row: the record's id, the index of its cause, and the id of its kept copy, or
the reference entry that it matches.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from distpack.corpus.input_splits import Removals
from distpack.corpus.removals import REMOVAL_CAUSES, write_removals
from distpack.formats.curation import CONTAMINATED, EXACT_DUPLICATE, FILTERED, NEAR_DUPLICATE
from distpack.formats.intermediate_file import read_small_file, write_small_file
from distpack.kernels.ragged import lengths_to_offsets
from distpack.stages.curation.record_ids import IdRange
from distpack.stages.curation.shuffle import Partition

_EXAMPLES_PER_GROUP = 3
_NO_CAUSE = _NO_SOURCE = -1


class DecisionGroup(Struct, array_like=True):
    """Decisions with the same source, cause and source of the kept copy."""

    source_index: int
    cause_index: int
    kept_source_index: int  # negative, unless they are duplicates
    count: int
    examples: list[tuple[int, int]]  # the id of a duplicate, and that of its kept copy


class DecisionCommit(Struct):
    file_name: str
    row_count: int
    groups: list[DecisionGroup]
    removed_bytes: dict[int, int]  # of duplicate and contaminated documents, by input split
    entry_counts: dict[int, int]  # of contaminated documents, by reference entry

    def get_file_sizes(self) -> dict[str, int | None]:
        return {self.file_name: 24 * self.row_count}


class DecisionContext(NamedTuple):
    directory: str
    split_offsets: np.ndarray
    split_sources: np.ndarray

    def find_splits(self, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.split_offsets, ids, "right") - 1


def read_decisions(directory: str, file_name: str) -> np.ndarray:
    return np.frombuffer(read_small_file(directory, file_name), np.int64).reshape(-1, 3)


def select_duplicates(cause_indices: np.ndarray) -> np.ndarray:
    return np.isin(cause_indices, (EXACT_DUPLICATE, NEAR_DUPLICATE))


def _build_decisions(id_range: IdRange, link_partitions: list[Partition]) -> np.ndarray:
    causes, targets = np.full(len(id_range.ids), _NO_CAUSE), np.full(len(id_range.ids), -1)
    causes[id_range.get_offsets(id_range.read_rows("filtered")[:, 0])] = FILTERED
    matches = id_range.read_rows("matches").astype(np.int64)
    offsets = id_range.get_offsets(matches[:, 0])
    causes[offsets], targets[offsets] = CONTAMINATED, matches[:, 1]
    for cause, partition in zip((EXACT_DUPLICATE, NEAR_DUPLICATE), link_partitions):
        ids, kept_ids = partition.read_rows().astype(np.int64).T
        # An exact duplicate becomes a near one if its first copy is removed too.
        is_new = (kept_ids < ids) & (kept_ids != targets[id_range.get_offsets(ids)])
        offsets = id_range.get_offsets(ids[is_new])
        causes[offsets], targets[offsets] = cause, kept_ids[is_new]
    offsets = np.flatnonzero(causes != _NO_CAUSE)
    return np.column_stack([offsets + id_range.ids.start, causes[offsets], targets[offsets]])


def _group_decisions(context: DecisionContext, decisions: np.ndarray) -> list[DecisionGroup]:
    ids, causes, targets = decisions.T
    sources, is_duplicate = (
        context.split_sources[context.find_splits(ids)],
        select_duplicates(causes),
    )
    kept_sources = np.full(len(ids), _NO_SOURCE)
    kept_sources[is_duplicate] = context.split_sources[context.find_splits(targets[is_duplicate])]
    keys = sources << 40 | causes << 32 | kept_sources - _NO_SOURCE
    order, groups = np.argsort(keys, stable=True), []
    for start, count in zip(*np.unique(keys[order], return_index=True, return_counts=True)[1:]):
        members, first = order[start : start + count], order[start]
        # Copies of different documents are more informative than several of one.
        examples = np.sort(members[np.unique(targets[members], return_index=True)[1]])
        examples = examples[: _EXAMPLES_PER_GROUP * (kept_sources[first] != _NO_SOURCE)]
        pairs = list(zip(ids[examples].tolist(), targets[examples].tolist()))
        key = int(sources[first]), int(causes[first]), int(kept_sources[first])
        groups.append(DecisionGroup(*key, int(count), pairs))
    return groups


def classify_id_range(
    context: DecisionContext, item: tuple[IdRange, list[Partition]]
) -> DecisionCommit:
    """`item` has the links to exact copies and then those to kept copies, as far as they exist."""
    id_range, link_partitions = item
    decisions = _build_decisions(id_range, link_partitions)
    documents = id_range.read_rows("documents").view(np.int64)
    removed = documents[id_range.build_mask(decisions[:, 0])[id_range.get_offsets(documents[:, 0])]]
    splits, starts = np.unique(context.find_splits(removed[:, 0]), return_index=True)
    byte_counts = np.diff(lengths_to_offsets(removed[:, 3])[[*starts, len(removed)]])
    entries, counts = np.unique(decisions[decisions[:, 1] == CONTAMINATED, 2], return_counts=True)
    return DecisionCommit(
        write_small_file(context.directory, ".decisions", decisions.tobytes()),
        len(decisions),
        _group_decisions(context, decisions),
        dict(zip(splits.tolist(), byte_counts.tolist())),
        dict(zip(entries.tolist(), counts.tolist())),
    )


class RemovalsCommit(Struct):
    file_names: dict[int, str]  # by input split

    def get_file_sizes(self) -> dict[str, int | None]:
        return dict.fromkeys(self.file_names.values())


class RemovalsTask(NamedTuple):
    """The input splits that start in one id range, and the decision files that cover them."""

    record_counts: dict[int, list[int]]  # of each file range, by input split
    decision_files: list[str]


def plan_removals_tasks(
    decision_commits: list[DecisionCommit], record_counts: list[list[int]]
) -> list[RemovalsTask]:
    files_by_split = defaultdict[int, list[str]](list)
    for commit in decision_commits:
        for split_index in commit.removed_bytes:
            files_by_split[split_index].append(commit.file_name)
    tasks = defaultdict[str, RemovalsTask](lambda: RemovalsTask({}, []))
    for split_index, file_names in files_by_split.items():
        task = tasks[file_names[0]]
        task.record_counts[split_index] = record_counts[split_index]
        task.decision_files.extend(name for name in file_names if name not in task.decision_files)
    return list(tasks.values())


def write_split_removals(
    context: tuple[DecisionContext, str], task: RemovalsTask
) -> RemovalsCommit:
    (decision_directory, split_offsets, _), directory = context
    arrays = (read_decisions(decision_directory, name) for name in task.decision_files)
    ids, causes = np.concatenate([rows[rows[:, 1] != FILTERED, :2] for rows in arrays]).T.copy()
    cause_indices = np.where(
        causes == CONTAMINATED,
        REMOVAL_CAUSES.index("contaminated_documents"),
        REMOVAL_CAUSES.index("duplicate_documents"),
    )
    removals: dict[int, Removals] = {}
    for split_index, record_counts in task.record_counts.items():
        offsets = split_offsets[split_index] + lengths_to_offsets(np.array(record_counts))
        selection = slice(*np.searchsorted(ids, offsets[[0, -1]]))
        range_indices = np.searchsorted(offsets, ids[selection], "right") - 1
        record_indices = ids[selection] - offsets[range_indices]
        removals[split_index] = write_removals(
            directory, range_indices, record_indices, cause_indices[selection]
        )
    return RemovalsCommit({index: item.file_name for index, item in removals.items()})
