"""The errors that several trainers raise.

Workers raise them too, so `args` holds the constructor's arguments, which unpickling requires.
"""

from distpack.errors import DistpackError


class VocabSizeError(DistpackError):
    """`vocab_size` is less than the number of tokens that the vocabulary must contain."""

    def __init__(self, vocab_size: int, min_vocab_size: int) -> None:
        super().__init__(vocab_size, min_vocab_size)

    def __str__(self) -> str:
        vocab_size, min_vocab_size = self.args
        return (
            f"vocab_size={vocab_size} is smaller than the {min_vocab_size:,} tokens that the "
            f"alphabet and the special tokens require. Set it to at least {min_vocab_size}."
        )


class SpecialTokenCollisionError(DistpackError):
    """Training could produce a special token from ordinary text."""

    def __init__(self, token: str) -> None:
        super().__init__(token)

    def __str__(self) -> str:
        return (
            f"special_tokens contains {self.args[0]!r}, which training could also produce from "
            "ordinary text. That text would then encode as a control token. Use a token that "
            "the pre-tokenizer splits, such as '<|name|>'."
        )
