"""Infers the role of a special token from its text, and names reserved tokens."""

from itertools import count, islice

# The normalized token names that imply each role, in order of priority.
_TOKEN_NAMES_BY_ROLE = {
    "eos_token": ("eos", "/s", "endoftext", "end_of_text"),
    "bos_token": ("bos", "s", "startoftext", "begin_of_text"),
    **{f"{name}_token": (name,) for name in ("pad", "unk", "cls", "sep", "mask")},
}


def normalize_token_name(token: str) -> str:
    """Return `token` in lower case and without delimiters: "unk" for "[UNK]" and "<|unk|>"."""
    return token.strip("<|[]>").lower()


def find_unknown_token(tokens: list[str]) -> str | None:
    return next(
        (token for token in tokens if normalize_token_name(token) in ("unk", "unknown")), None
    )


def infer_roles(tokens: list[str]) -> dict[str, str]:
    """Return the token of each role. A sole token with an unrecognized name is the EOS token."""
    tokens_by_name = {normalize_token_name(token): token for token in reversed(tokens)}
    tokens_by_role = {
        role: tokens_by_name[name]
        for role, names in _TOKEN_NAMES_BY_ROLE.items()
        for name in reversed(names)
        if name in tokens_by_name
    }
    return tokens_by_role or ({"eos_token": tokens[0]} if len(tokens) == 1 else {})


def list_reserved_tokens(token_count: int, existing_tokens: set[str]) -> list[str]:
    """Return `token_count` placeholders, named as in Llama 3, that are not in `existing_tokens`."""
    tokens = (f"<|reserved_special_token_{index}|>" for index in count())
    return list(islice((token for token in tokens if token not in existing_tokens), token_count))
