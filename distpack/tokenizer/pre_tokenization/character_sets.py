"""Computes the set of code points that an atom of a pattern matches.

The sets come from running `tokenizers` over all of Unicode, so they agree with it on every code
point, whichever Unicode version each of its components was built with.
"""

from functools import cache

import numpy as np
from tokenizers import Regex, normalizers, pre_tokenizers

CODE_POINT_COUNT = 0x110000

# Atoms for the predicates that pre-tokenizers implement in Rust rather than with a pattern.
SPACE, PUNCTUATION, DIGIT, NOT_WORD = (
    rf"\p{{tokenizers:{name}}}" for name in ("space", "punctuation", "digit", "not-word")
)
_PRE_TOKENIZERS_BY_ATOM = {
    SPACE: pre_tokenizers.WhitespaceSplit,
    PUNCTUATION: pre_tokenizers.Punctuation,
    DIGIT: pre_tokenizers.Digits,
    NOT_WORD: pre_tokenizers.Whitespace,
}


@cache
def _get_all_characters() -> tuple[np.ndarray, str]:
    code_points = np.r_[0:0xD800, 0xE000:CODE_POINT_COUNT].astype(np.uint32)
    return code_points, code_points.tobytes().decode("utf-32-le")


def build_membership_mask(atom: str) -> np.ndarray:
    """Return a boolean array, indexed by code point, that is True where `atom` matches."""
    code_points, text = _get_all_characters()
    mask = np.zeros(CODE_POINT_COUNT, bool)
    if atom in _PRE_TOKENIZERS_BY_ATOM:
        # A character matches if the pre-tokenizer splits between the "a" on either side of it.
        words = _PRE_TOKENIZERS_BY_ATOM[atom]().pre_tokenize_str("a" + "a".join(text) + "a")
        ends = np.array([end for _, (_, end) in words[:-1]])
        mask[code_points[ends[ends % 2 == 1] // 2]] = True
    else:
        unmatched_run = Regex(rf"(?:(?!{atom})[\s\S]){{1,999}}")
        matched_text = normalizers.Replace(unmatched_run, "").normalize_str(text)
        mask[np.frombuffer(matched_text.encode("utf-32-le"), np.uint32)] = True
    return mask
