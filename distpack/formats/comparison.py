"""The result of comparing tokenizers. Its JSON form is what `distpack compare --json` writes."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

GiniBasis = Literal["bytes", "parallel_text", "parity_ratio"]


class SourceSampleSummary(Struct):
    """The text that was measured. Words are separated by whitespace.

    `rejected` is the number of invalid records that `skip_bad` skipped in the input that was read.
    """

    name: str
    documents: int
    text_bytes: int
    words: int
    rejected: int = 0


class TokenizerMetrics(Struct):
    """The measurements of one tokenizer on some text. A ratio is None if its divisor is 0.

    Attributes:
        unknown_rate: The fraction of the tokens that are the unknown token.
        round_trip: The fraction of the documents that decoding restores exactly.
        vocabulary_used: The fraction of the vocabulary that occurs in the text.
        dropped_characters: The number of characters for which the tokenizer emits nothing.
    """

    tokens: int
    bytes_per_token: float | None
    tokens_per_word: float | None
    unknown_rate: float | None
    round_trip: float
    vocabulary_used: float
    dropped_characters: int


class TokenizerComparison(Struct):
    """`gini` is the Gini coefficient of the sources' token costs, or None for one source."""

    vocab_size: int
    gini: float | None
    total: TokenizerMetrics
    sources: dict[str, TokenizerMetrics]


class Comparison(Struct):
    """The outcome of `compare`.

    Attributes:
        samples: The size of each source's sample.
        tokenizers: By tokenizer name, the measurements on each source and on all of them.
        gini_basis: What a source's token cost is: its tokens per byte, the tokens of its
            `parallel_text`, or its tokens per byte multiplied by its `parity_ratio`.
    """

    samples: list[SourceSampleSummary]
    tokenizers: dict[str, TokenizerComparison]
    gini_basis: GiniBasis = "bytes"

    def to_dict(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)
