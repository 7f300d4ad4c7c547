"""Chooses where `--overflow truncate` cuts a chat."""

import numpy as np

from distpack.formats.chunks import IGNORE_INDEX


def find_last_turn_end(labels: np.ndarray, max_length: int, stop_token_ids: tuple[int, ...]) -> int:
    """Return the length up to the last trained turn that fits, or `len(labels)` if none does.

    A turn ends with a trained token that is a stop token, or that an untrained token follows.
    `labels` must be longer than `max_length`.
    """
    head, following = labels[:max_length], labels[1 : max_length + 1]
    is_turn_end = (following == IGNORE_INDEX) | np.isin(head, stop_token_ids)
    is_turn_end &= head != IGNORE_INDEX
    positions = np.flatnonzero(is_turn_end[1:])  # the first token is never a target
    return int(positions[-1]) + 2 if len(positions) else len(labels)
