"""Writes a tokenizer in the format of another library."""

import base64
import hashlib
from importlib.util import find_spec

from distpack import storage
from distpack.errors import DistpackError
from distpack.formats.manifest import encode_indented_json
from distpack.runtime.progress import format_count
from distpack.tokenizer.conversion import TIKTOKEN_SETTINGS_FILE_NAME
from distpack.tokenizer.files import load_tokenizer
from distpack.tokenizer.tiktoken_format import (
    UnsupportedTokenizerError,
    check_with_tiktoken,
    convert_to_tiktoken,
)

_RANKS_FILE_NAME = "tokenizer.tiktoken"


def export_to_tiktoken(tokenizer_name: str, output: str) -> list[str]:
    """Write the ranks and the settings to the directory `output`, and return the summary lines."""
    tokenizer = load_tokenizer(tokenizer_name)
    check_line = "The ids were not checked, because tiktoken is not installed."
    try:
        encoding = convert_to_tiktoken(tokenizer)
        if find_spec("tiktoken"):
            text_count = check_with_tiktoken(tokenizer, encoding)
            check_line = f"tiktoken gives this tokenizer's ids on {text_count:,} generated texts."
    except UnsupportedTokenizerError as error:
        raise DistpackError(
            f"The tiktoken format cannot express {storage.redact_uri(tokenizer_name)}, because "
            f"{error}. Use its tokenizer.json with the tokenizers library, or train a byte-level "
            "BPE with one split pattern."
        ) from None
    ranks = b"".join(
        b"%b %d\n" % (base64.b64encode(token), rank)
        for token, rank in encoding.mergeable_ranks.items()
    )
    settings = {
        "pat_str": encoding.pat_str,
        "special_tokens": encoding.special_tokens,
        "eos_token": tokenizer.config.get("eos_token"),
        "ranks_sha256": hashlib.sha256(ranks).hexdigest(),
    }
    directory = storage.normalize_location(output)
    storage.write_bytes(storage.join_location(directory, _RANKS_FILE_NAME), ranks)
    storage.write_bytes(
        storage.join_location(directory, TIKTOKEN_SETTINGS_FILE_NAME),
        encode_indented_json(settings),
    )
    lines = [
        f"Wrote {format_count(len(encoding.mergeable_ranks), 'rank')} to {_RANKS_FILE_NAME}, and "
        f"the pattern and {format_count(len(encoding.special_tokens), 'special token')} to "
        f"{TIKTOKEN_SETTINGS_FILE_NAME}, in {storage.redact_uri(directory)}",
        check_line,
    ]
    prefix_ids, suffix_ids = tokenizer.get_post_processor_ids()
    if prefix_ids or suffix_ids:
        lines.append(
            f"tiktoken has no post-processor: add the ids {list(prefix_ids)} before each text and "
            f"{list(suffix_ids)} after it."
        )
    return lines
