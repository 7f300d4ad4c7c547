"""The names of a training view's arrays (its ports), and the invariants between those arrays."""

from enum import StrEnum
from typing import ClassVar

import numpy as np

from distpack.formats.chunks import IGNORE_INDEX

PADDING_ROW_INDEX = -1  # the dataset index of a row that only completes a batch
PAD, TOKEN, MASK = range(3)  # values of `kinds`
ROOT, NO_PARENT = -1, -2  # values of `parents`


class TrainingViewPort(StrEnum):
    """The name of each array of a `TrainingView`. `ALL` lists them in order."""

    ALL: ClassVar[tuple[TrainingViewPort, ...]]

    SELECTION = "selection"
    ROSTER_ROWS = "roster_rows"
    OBJECTIVE = "objective"
    OBJECTIVE_GROUPS = "objective_groups"
    OBJECTIVE_GROUP_MEMBERS = "objective_group_members"
    CANARIES = "canaries"
    TOKEN_IDS = "token_ids"
    MASK_LABELS = "mask_labels"
    MASK_WEIGHTS = "mask_weights"
    AUTOREGRESSIVE_LABELS = "autoregressive_labels"
    RETENTION_LABELS = "retention_labels"
    BRANCH_LABELS = "branch_labels"
    BRANCH_IDS = "branch_ids"
    SOURCE_SLOTS = "source_slots"
    LOGICAL_POSITIONS = "logical_positions"
    KINDS = "kinds"
    PARENTS = "parents"


TrainingViewPort.ALL = tuple(TrainingViewPort)
_TOKEN_PORTS = TrainingViewPort.ALL[TrainingViewPort.ALL.index(TrainingViewPort.TOKEN_IDS) :]


def find_invariant_violations(ports: dict[str, np.ndarray]) -> list[str]:
    """Describe each invariant that the arrays violate, using nothing but the arrays."""
    kinds, parents, positions = ports["kinds"], ports["parents"], ports["logical_positions"]
    if any(ports[name].shape != (len(ports["selection"]), kinds.shape[1]) for name in _TOKEN_PORTS):
        return ["the per-token ports differ in shape"]
    columns, is_token, has_parent = np.arange(kinds.shape[1]), kinds != PAD, parents >= 0
    if not ((parents < columns) & (parents >= NO_PARENT)).all():
        return ["a parent does not precede its token"]

    def get_parent_values(values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values, np.maximum(parents, 0), axis=1)

    sequences = np.full(kinds.shape, -1)
    for index, (row, start, length) in enumerate(ports["roster_rows"][["row", "start", "length"]]):
        sequences[row, start : start + length] = index
    branches, groups = ports["branch_ids"], ports["objective_groups"]
    label_masks = [
        ports[f"{term}_labels"] != IGNORE_INDEX
        for term in ("autoregressive", "mask", "retention", "branch")
    ]
    has_next_label, has_mask_label, has_retention_label, has_branch_label = label_masks
    is_continued = np.roll((parents == columns - 1) & has_parent, -1, axis=1)
    members = np.split(ports["objective_group_members"], groups["member_offset"][1:])
    labelled_rows = [np.flatnonzero(mask.any(axis=1)) for mask in label_masks]
    parent_branches = get_parent_values(branches)
    invariants = {
        "a value of kinds is unknown": np.isin(kinds, (PAD, TOKEN, MASK)),
        "a token id is negative": ports["token_ids"] >= 0,
        "roster_rows does not cover exactly the tokens": (sequences >= 0) == is_token,
        "kinds and parents disagree on padding": (parents == NO_PARENT) == ~is_token,
        "a parent lies in another sequence": ~has_parent
        | (get_parent_values(sequences) == sequences),
        "a branch continues another branch": ~has_parent
        | (parent_branches == branches)
        | (parent_branches < 0),
        "a position does not follow its parent's": ~is_token
        | (positions == np.where(has_parent, get_parent_values(positions) + 1, 0)),
        "kinds and source_slots disagree on padding": (ports["source_slots"] >= 0) == is_token,
        "a next-token label crosses a boundary": ~(has_next_label | has_retention_label)
        | is_continued,
        "a token is in two next-token terms": ~(has_next_label & has_retention_label),
        "a branch label has no branch or no parent": ~has_branch_label
        | (has_parent & (branches >= 0)),
        "mask_labels and mask_weights disagree": has_mask_label == (ports["mask_weights"] > 0),
        "a mask token has no label, or padding has one": np.where(
            has_mask_label, is_token, kinds != MASK
        ),
        "a padding row holds tokens": ~is_token[ports["selection"]["row"] == PADDING_ROW_INDEX],
        "a member_count is incorrect": groups["member_count"] == list(map(len, members)),
        "a labelled row is not in its group": [
            np.isin(rows, group).all() for rows, group in zip(labelled_rows, members)
        ],
        "a denominator is below this view's label count": groups["denominator"][:3]
        >= [mask.sum() for mask in label_masks[:3]],
    }
    return [violation for violation, holds in invariants.items() if not np.all(holds)]
