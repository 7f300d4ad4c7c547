"""Converts a token of a byte-level vocabulary to the bytes that it stands for."""

from distpack.tokenizer.pre_tokenization.characters import BYTE_ALPHABET

BYTES_BY_CHARACTER = {chr(code_point): byte for byte, code_point in enumerate(BYTE_ALPHABET)}


def decode_byte_level_token(token: str) -> bytes:
    """Return the bytes of `token`. As in `tokenizers`, one outside the alphabet is plain text."""
    if not BYTES_BY_CHARACTER.keys() >= set(token):
        return token.encode()
    return bytes(map(BYTES_BY_CHARACTER.__getitem__, token))
