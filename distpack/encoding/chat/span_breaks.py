"""Encodes the text on each side of a trained span's edge separately.

With SuperBPE, the end of a prompt and the start of its answer would usually share a token, and
the model would never be trained on the tokens that end the prompt in inference. A break is an
empty control token at the edge, which is removed again after encoding.
"""

from bisect import bisect_left

import numpy as np
from msgspec.structs import replace

from distpack.encoding.chat.control_tokens import Sample
from distpack.kernels.ragged import Ragged

_PLACEHOLDER_ID = 0


def _find_character_start(text: bytes, offset: int) -> int:
    while offset < len(text) and text[offset] & 0xC0 == 0x80:
        offset -= 1
    return offset


def insert_breaks(sample: Sample) -> Sample:
    """Return a copy with a break at each span edge that is not inside a control token."""
    matches, text = sample.control_tokens, sample.text
    spans = [
        (_find_character_start(text, start), _find_character_start(text, end))
        for start, end in sample.trained_spans
    ]
    breaks = [
        (offset, offset, _PLACEHOLDER_ID)
        for offset in {offset for span in spans for offset in span}
        if not (index := bisect_left(matches, (offset,))) or matches[index - 1][1] <= offset
    ]
    return replace(sample, control_tokens=sorted(matches + breaks), trained_spans=spans)


def find_break(sample: Sample, offset: int) -> int | None:
    """Return the index in `sample.control_tokens` of the break at `offset`, if there is one."""
    index = bisect_left(sample.control_tokens, (offset,))
    is_break = sample.control_tokens[index : index + 1] == [(offset, offset, _PLACEHOLDER_ID)]
    return index if is_break else None


def remove_breaks(
    ids: Ragged, labels: np.ndarray, samples: list[Sample], control_positions: np.ndarray
) -> tuple[Ragged, np.ndarray]:
    """`control_positions` has the position in `ids.values` of each control token of `samples`."""
    is_break = [start == end for sample in samples for start, end, _ in sample.control_tokens]
    positions = control_positions[np.array(is_break, bool)]
    offsets = ids.offsets - np.searchsorted(positions, ids.offsets)
    return Ragged(np.delete(ids.values, positions), offsets), np.delete(labels, positions)
