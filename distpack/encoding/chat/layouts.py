"""Locates the turns of a plain chat with one rendering, which is the common case.

The turns of a chat of placeholders are located once for each sequence of roles. That gives its
layout: the template's text between the contents, and the span boundaries within that text. If a
real chat renders to that text with its contents inserted, it has the same boundaries, and none of
its content was dropped. Any other chat takes the general path.
"""

import re
from bisect import bisect_right
from itertools import accumulate, chain
from typing import NamedTuple

from distpack.encoding.chat.control_tokens import Sample, Span

_PLACEHOLDER_PATTERN = re.compile("⟬(\\d+)⟭".encode())
_MIN_COLLAPSED_LENGTH = 8

type Shape = tuple[tuple[str, bool | None], ...]  # the role and the training flag of each message


def format_placeholder(message_index: int) -> str:
    return f"⟬{message_index}⟭"


def collapse_shape(shape: Shape) -> tuple[Shape, int]:
    """Remove repeated exchanges, so that long chats share a layout. Also return their count."""
    count = (len(shape) - _MIN_COLLAPSED_LENGTH) // 2
    if count > 0 and shape[2:-4] == shape[4:-2]:
        return shape[:2] + shape[2 + 2 * count :], count
    return shape, 0


class Layout(NamedTuple):
    """Fragment `i` precedes the content of message `i`, and the last fragment ends the sample."""

    fragments: list[bytes]
    boundaries: list[list[int]]  # of the trained spans, as offsets within each fragment
    stop_marker: bytes  # the end of the last fragment, which the template does not write
    undeclared_stop_token: str | None

    @classmethod
    def from_sample(cls, sample: Sample, rendered_size: int) -> Layout | None:
        """Return the layout of a chat of placeholders, if each of them occurs once, in order."""
        pieces = _PLACEHOLDER_PATTERN.split(sample.text)
        if list(map(int, pieces[1::2])) != list(range(sample.message_count)):
            return None
        fragments = pieces[::2]
        starts = [0, *(match.end() for match in _PLACEHOLDER_PATTERN.finditer(sample.text))]
        boundaries: list[list[int]] = [[] for _ in fragments]
        for offset in chain.from_iterable(sample.trained_spans):
            index = bisect_right(starts, offset) - 1
            if offset - starts[index] > len(fragments[index]):
                return None
            boundaries[index].append(offset - starts[index])
        stop_marker = sample.text[rendered_size:]
        return cls(fragments, boundaries, stop_marker, sample.undeclared_stop_token)

    def repeat_exchange(self, count: int) -> Layout:
        """Reverse `collapse_shape`."""
        fragments, boundaries = self.fragments, self.boundaries
        return self._replace(
            fragments=fragments[:3] + fragments[3:5] * count + fragments[3:],
            boundaries=boundaries[:3] + boundaries[3:5] * count + boundaries[3:],
        )

    def locate_spans(self, text: bytes, contents: list[bytes]) -> list[Span] | None:
        """Return the trained spans, or None if `text` is not this layout around `contents`."""
        pieces = [b""] * (2 * len(contents) + 1)
        pieces[::2], pieces[1::2] = self.fragments, contents
        if b"".join(pieces) != text:
            return None
        starts = list(accumulate(map(len, pieces), initial=0))[::2]
        offsets = [
            start + offset for start, items in zip(starts, self.boundaries) for offset in items
        ]
        return list(zip(offsets[::2], offsets[1::2]))
