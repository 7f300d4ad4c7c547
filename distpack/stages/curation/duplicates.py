"""Finds duplicate documents with shuffles through storage. Contaminated documents take no part.

1. Content hashes are grouped, which links each exact duplicate to its first copy.
2. The band keys of the other documents are grouped, which gives groups of candidates.
3. The sketches of each group are brought together and compared, which links near duplicates.
4. Rounds of `contract_edges` replace the links with one to the first document of each component.

A link is a row `(document, earlier document)`, in the partition of its first id.
"""

from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from distpack.curation.components import contract_edges
from distpack.curation.grouping import build_candidate_groups, find_run_offsets, link_equal_keys
from distpack.curation.minhash import (
    SKETCH_COLUMNS,
    Banding,
    compute_band_keys,
    connect_similar_rows,
)
from distpack.stages.curation.record_ids import IdRange, RecordIds
from distpack.stages.curation.shuffle import (
    Partition,
    Partitioning,
    RowWriter,
    ShuffledRows,
    StepFunction,
    StepRunner,
)

STEP_COUNTS = {"exact": 2, "near": 7}
_SKETCH_BATCH_ROWS = 1 << 15


def _emit_hashes(task_input: tuple[IdRange], writer: RowWriter) -> None:
    (id_range,) = task_input
    is_contaminated = id_range.build_mask(id_range.read_rows("matches")[:, 0])
    rows = id_range.read_rows("documents")
    writer.add_rows(rows[~is_contaminated[id_range.get_offsets(rows[:, 0])]][:, [1, 2, 0]])


def _emit_exact_links(partition: Partition, writer: RowWriter) -> None:
    writer.add_rows(link_equal_keys(partition.read_rows()))


def _emit_band_keys(
    banding: Banding, task_input: tuple[IdRange, Partition], writer: RowWriter
) -> None:
    id_range, exact_links = task_input
    is_removed = id_range.build_mask(
        id_range.read_rows("matches")[:, 0], exact_links.read_rows()[:, 0]
    )
    for rows in id_range.iter_rows("sketches"):
        rows = rows[~is_removed[id_range.get_offsets(rows[:, 0])]]
        band_rows = np.empty((len(rows), banding.band_count, 2), np.uint64)
        band_rows[..., 0], band_rows[..., 1] = compute_band_keys(rows[:, 1:], banding), rows[:, :1]
        writer.add_rows(band_rows.reshape(-1, 2))


def _emit_memberships(partition: Partition, writer: RowWriter) -> None:
    writer.add_rows(build_candidate_groups(partition.read_rows()))


def _emit_sketches(task_input: tuple[IdRange, Partition], writer: RowWriter) -> None:
    id_range, partition = task_input
    memberships = partition.read_rows()
    memberships = memberships[np.lexsort(memberships.T[::-1])]
    ids, group_keys = memberships[find_run_offsets(memberships)[:-1]].T.copy()
    for rows in id_range.iter_rows("sketches"):
        sketch_ids = rows[:, 0].copy()
        first, last = (
            np.searchsorted(ids, sketch_ids[0]),
            np.searchsorted(ids, sketch_ids[-1], "right"),
        )
        for start in range(first, last, _SKETCH_BATCH_ROWS):
            batch = slice(start, min(start + _SKETCH_BATCH_ROWS, last))
            selected_rows = rows[np.searchsorted(sketch_ids, ids[batch])]
            writer.add_rows(np.column_stack([group_keys[batch], selected_rows]))


def _emit_near_links(threshold: float, partition: Partition, writer: RowWriter) -> None:
    rows = partition.read_rows()
    order = np.lexsort((rows[:, 1], rows[:, 0]))
    roots = connect_similar_rows(rows, order, find_run_offsets(rows[order, :1]), threshold)
    ids = rows[order, 1]
    writer.add_rows(np.column_stack([ids, ids[roots]])[ids != ids[roots]])


def _emit_contracted_links(task_input: tuple[IdRange, Partition], writer: RowWriter) -> bool:
    id_range, *partitions = task_input
    edges = np.concatenate([partition.read_rows() for partition in partitions])
    edges, has_merged = contract_edges(edges, id_range.ids)
    writer.add_rows(edges)
    return has_merged


class DuplicateFinder(NamedTuple):
    record_ids: RecordIds
    steps: StepRunner

    def _map_ranges(
        self, name: str, function: StepFunction, output: Partitioning, *inputs: ShuffledRows
    ) -> ShuffledRows:
        def get_input(index: int) -> tuple[object, ...]:
            return self.record_ids.get_range(index), *(rows.get_partition(index) for rows in inputs)

        return self.steps.run_step(name, function, self.record_ids.range_indices, get_input, output)

    def _shuffle_and_reduce(
        self,
        name: str,
        functions: tuple[StepFunction, StepFunction],
        partitioning: Partitioning,
        *inputs: ShuffledRows,
    ) -> ShuffledRows:
        """Emit rows from each id range, group them by hash, and send the result back by id."""
        rows = self._map_ranges(f"{name}-map", functions[0], partitioning, *inputs)
        self.steps.on_progress(1)
        results = self.steps.run_step(
            f"{name}-reduce",
            functions[1],
            rows.list_indices(),
            rows.get_partition,
            self.record_ids.get_partitioning(2),
        )
        self.steps.on_progress(1)
        return results

    def _connect_components(self, *inputs: ShuffledRows) -> ShuffledRows:
        partitioning, stable_count = self.record_ids.get_partitioning(2), 0
        for round_index in count():
            name = f"components-{round_index}-map"
            links = self._map_ranges(name, _emit_contracted_links, partitioning, *inputs)
            inputs, stable_count = (links,), 0 if links.has_changed else stable_count + 1
            # The only range of a small job has seen every link.
            if stable_count == 2 or len(self.record_ids.range_indices) == 1:
                break
        self.steps.on_progress(1)
        return links

    def link_exact_duplicates(self, document_count: int) -> ShuffledRows:
        partitioning = Partitioning.by_hash(document_count, 3)
        return self._shuffle_and_reduce("hashes", (_emit_hashes, _emit_exact_links), partitioning)

    def link_near_duplicates(
        self, exact_links: ShuffledRows, sketch_count: int, threshold: float
    ) -> ShuffledRows:
        banding = Banding.from_threshold(threshold)
        memberships = self._shuffle_and_reduce(
            "bands",
            (partial(_emit_band_keys, banding), _emit_memberships),
            Partitioning.by_hash(sketch_count * banding.band_count, 2),
            exact_links,
        )
        near_links = self._shuffle_and_reduce(
            "sketches",
            (_emit_sketches, partial(_emit_near_links, threshold)),
            Partitioning.by_hash(memberships.row_count, 2 + SKETCH_COLUMNS),
            memberships,
        )
        return self._connect_components(exact_links, near_links)
