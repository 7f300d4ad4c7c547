"""Selects a validation split with a given number of tokens from each source.

Each source contributes its documents with the lowest text hashes, as it does for a fraction. The
result is a set of hashes, so a copy of such a document is held out in every source and phase.
"""

from collections import defaultdict

import numpy as np

from distpack.config import Source
from distpack.errors import DistpackError
from distpack.kernels.hashing import hash_integers
from distpack.runtime.runner import Runner
from distpack.stages.pack.history import History
from distpack.stages.pack.partitions import (
    VALIDATION_SEED,
    DocumentPartition,
    PackContext,
    PartitionReader,
)

# A later phase needs spare candidates, because it rejects those that an earlier one trained on.
_CANDIDATE_FACTOR = 4
_CANDIDATE_DTYPE = np.dtype([("hash", "<u8"), ("token_count", "<i8")])


def _take_lowest(candidates: np.ndarray, token_count: int) -> np.ndarray:
    """Return the fewest candidates, in hash order, that have at least `token_count` tokens."""
    keys = hash_integers(candidates["hash"], VALIDATION_SEED)
    order = np.lexsort((candidates["token_count"], keys))
    last_index = np.searchsorted(np.cumsum(candidates["token_count"][order]), token_count)
    return candidates[order[: last_index + 1]]


def _list_candidates(
    context: tuple[PackContext, int], group: DocumentPartition
) -> tuple[np.ndarray, int]:
    """Return the candidates of `group`, and its token count."""
    reader = PartitionReader(context[0], group)
    token_counts = reader.count_document_tokens(reader.sequences)
    candidates = np.empty(len(token_counts), _CANDIDATE_DTYPE)
    candidates["hash"], candidates["token_count"] = reader.hashes, token_counts
    is_candidate = (token_counts > 0) & (reader.levels == 0)
    return _take_lowest(candidates[is_candidate], context[1]), int(token_counts.sum())


def _find_used_hashes(
    context: tuple[PackContext, np.ndarray], group: DocumentPartition
) -> np.ndarray:
    reader = PartitionReader(context[0], group)
    return np.intersect1d(reader.hashes[reader.levels > 0], context[1])


def select_validation_hashes(
    token_count: int,
    sources: tuple[Source, ...],
    history: History,
    context: PackContext,
    groups: list[DocumentPartition],
    runner: Runner,
) -> np.ndarray:
    """Return the hashes of `history`, and those selected from the sources that it lacks."""
    old_indices = {i for phase in history.phases for i in phase.matches.continued_sources}
    new_groups = [group for group in groups if group.source_index not in old_indices]
    limit = token_count * (_CANDIDATE_FACTOR if history.phases else 1)
    candidates: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(0, _CANDIDATE_DTYPE))
    source_token_counts = [0] * len(sources)
    for index, (part, group_tokens) in runner.map(_list_candidates, (context, limit), new_groups):
        source_index = new_groups[index].source_index
        merged = np.concatenate([candidates[source_index], part])
        candidates[source_index] = _take_lowest(merged, limit)
        source_token_counts[source_index] += group_tokens
    used_hashes = history.validation_hashes[:0]
    if history.phases and candidates:
        hashes = np.concatenate(list(candidates.values()))["hash"]
        results = runner.map(_find_used_hashes, (context, hashes), groups)
        used_hashes = np.concatenate([part for _, part in results])
    selected_hashes = [history.validation_hashes]
    for source_index, part in sorted(candidates.items()):
        selected = _take_lowest(part[~np.isin(part["hash"], used_hashes)], token_count)
        if 0 < selected["token_count"].sum() == source_token_counts[source_index]:
            raise DistpackError(
                f"--validation {token_count} holds out that many tokens of each source, in whole "
                f"documents, which leaves none of the {source_token_counts[source_index]:,} "
                f"tokens of source {sources[source_index].name!r} to train on. Decrease it, or "
                "pass a fraction, such as 0.01."
            )
        selected_hashes.append(selected["hash"])
    return np.unique(np.concatenate(selected_hashes))
