"""Finds a tokenizer's added tokens in text, with the matching rules of `tokenizers`."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from distpack.kernels.ragged import BufferPool
from distpack.tokenizer.files import Json
from distpack.tokenizer.pre_tokenization.patterns import UnsupportedPipelineError
from distpack.tokenizer.pre_tokenization.text_batch import Spans, TextBatch, replace_spans

# The Unicode White_Space property, which is what `tokenizers` strips.
_WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_WHITESPACE_BYTES = tuple(character.encode() for character in _WHITESPACE)


class AddedTokens:
    """Matches `tokens`, which maps the text of each token to its entry in `tokenizer.json`.

    Matching is leftmost-longest. Special tokens are matched too, but their text is not replaced.
    """

    def __init__(self, tokens: dict[str, Json], separator: int) -> None:
        if any(token["single_word"] and not token["special"] for token in tokens.values()):
            raise UnsupportedPipelineError("an added token with single_word=true")
        self._tokens = {text.encode(): token for text, token in tokens.items() if text}
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)))
        self.separator = separator
        self._buffers = BufferPool()

    def find_tokens(self, data: Any) -> Iterator[tuple[int, int, int]]:
        """Yield the start, end and id of each token in the UTF-8 bytes `data`.

        The span includes the whitespace that the token strips.
        """
        previous_end = 0
        for match in self._pattern.finditer(data):
            token = self._tokens[match.group()]
            if token["special"]:
                continue
            start, end = match.span()
            while token["lstrip"] and start > previous_end:
                preceding = bytes(data[max(start - 3, previous_end) : start])
                size = next(map(len, filter(preceding.endswith, _WHITESPACE_BYTES)), 0)
                if not size:
                    break
                start -= size
            while token["rstrip"]:
                following = bytes(data[end : end + 3])
                size = next(map(len, filter(following.startswith, _WHITESPACE_BYTES)), 0)
                if not size:
                    break
                end += size
            start = max(start, previous_end)
            previous_end = max(end, previous_end)
            yield start, previous_end, token["id"]

    def replace_tokens(
        self, batch: TextBatch, ids_by_separator: dict[int, np.ndarray]
    ) -> TextBatch:
        """Replace each token with `self.separator`, and store their ids in `ids_by_separator`."""
        matches = self.find_tokens(batch.data[: batch.size].data)
        columns: np.ndarray = np.fromiter(matches, np.dtype((np.int64, 3))).T
        starts, ends, ids_by_separator[self.separator] = np.ascontiguousarray(columns)
        spans = Spans(batch.data, starts, ends)
        return replace_spans(batch, [spans], bytes([self.separator]), self._buffers)
