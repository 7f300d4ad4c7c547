"""The input sizes above which encoding one record would need more than 2 GB of memory."""

from distpack.errors import InvalidRecordError

MAX_WORD_BYTES = 64 << 20
MAX_FALLBACK_TEXT_BYTES = 8 << 20


def check_word_size(byte_count: int) -> None:
    if byte_count > MAX_WORD_BYTES:
        raise InvalidRecordError(
            f"the text has {byte_count:,} consecutive bytes without a word boundary, and the "
            f"limit is {MAX_WORD_BYTES:,}. Divide it into shorter documents"
        )


def check_fallback_text_size(byte_count: int, description: str) -> None:
    """Check a text that is passed to `tokenizers`, which needs over 100 bytes for each byte."""
    if byte_count > MAX_FALLBACK_TEXT_BYTES:
        raise InvalidRecordError(
            f"the text has {byte_count:,} bytes, and the limit for {description} is "
            f"{MAX_FALLBACK_TEXT_BYTES:,}. Divide it into shorter documents"
        )
