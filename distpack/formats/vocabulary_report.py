"""What the HTML report shows of a trained vocabulary. It is not part of the manifest."""

from msgspec import Struct


class TokenEntry(Struct):
    id: int
    text: str
    length: int  # in `VocabularyReport.length_unit`
    count: int | None  # in the weighted training text, if the trainer counts tokens


class VocabularyReport(Struct):
    """`bytes_per_token` has, for each source, one value for each of `vocab_sizes`."""

    vocab_sizes: list[int]
    bytes_per_token: dict[str, list[float]]
    length_unit: str
    longest_tokens: list[TokenEntry]
    rarest_tokens: list[TokenEntry]
    unused_token_count: int | None
