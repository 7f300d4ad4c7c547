"""The special tokens that a tokenizer adds around each document."""

import msgspec


class BoundaryTokens(msgspec.Struct, frozen=True):
    """The token ids that precede and follow each document.

    With `wraps_each_sequence`, they are repeated around each sequence of a segmented document.
    """

    prefix_ids: tuple[int, ...] = ()
    suffix_ids: tuple[int, ...] = ()
    wraps_each_sequence: bool = False
