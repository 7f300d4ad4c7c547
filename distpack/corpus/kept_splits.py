"""The input splits of a job that removes documents."""

from typing import NamedTuple

from distpack.corpus.input_splits import InputSplit


class KeptSplit(NamedTuple):
    """An input split with its removals. `size` is the part of its stored bytes that is kept."""

    input_split: InputSplit
    size: int
