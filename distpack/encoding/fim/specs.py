"""Adapts a tokenizer's spec to the encoding of fill-in-the-middle examples."""

from distpack.encoding.fim.cuts import AFTER_LETTER, BEFORE_SPACE
from distpack.tokenizer.files import Json
from distpack.tokenizer.pre_tokenization.patterns import is_named_pattern
from distpack.tokenizer.pre_tokenization.pipeline import flatten_component

_COLLAPSE_WHITE_SPACE = {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}


def reserve_tokens(spec: Json, reserved_tokens: tuple[str, ...]) -> Json:
    """Return a spec with which no text is encoded as one of `reserved_tokens`."""
    tokens = [
        {**token, "special": True} if token["content"] in reserved_tokens else token
        for token in spec["added_tokens"]
    ]
    return {**spec, "added_tokens": tokens}


def remove_prefix_space(spec: Json) -> Json:
    """Return a spec that inserts and strips no space at a text's ends, or `spec` if it does not.

    A part can start or end inside a word or beside a space, where that would change the text.
    """
    normalizers = list(flatten_component(spec["normalizer"]))
    kept_normalizers = [item for item in normalizers if item["type"] not in ("Prepend", "Strip")]
    pre_tokenizers = []
    match list(flatten_component(spec["pre_tokenizer"])):
        case [{"type": "Metaspace", "prepend_scheme": "always" | "first"} as first, *others]:
            pre_tokenizers = [{**first, "prepend_scheme": "never"}, *others]
        case [{"type": "ByteLevel", "add_prefix_space": True} as first, *others]:
            pre_tokenizers = [{**first, "add_prefix_space": False}, *others]
        case [
            {"type": "WhitespaceSplit"},
            {"type": "Metaspace", "prepend_scheme": "always"} as second,
            *others,
        ]:  # T5 and XLM-R, which encode each run of white space as one space
            kept_normalizers.append(_COLLAPSE_WHITE_SPACE)
            pre_tokenizers = [{**second, "prepend_scheme": "never", "split": True}, *others]
    if kept_normalizers != normalizers:
        sequence = {"type": "Sequence", "normalizers": kept_normalizers}
        spec = {**spec, "normalizer": sequence if kept_normalizers else None}
    if pre_tokenizers:
        spec = {**spec, "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers}}
    return spec


def find_safe_cut_kinds(spec: Json) -> int:
    """Return the kinds of cut that no word spans, for a result of `remove_prefix_space`."""
    pre_tokenizers = flatten_component(spec["pre_tokenizer"])
    match [component for component in pre_tokenizers if component["type"] != "Digits"]:
        case [{"type": "Metaspace", "split": True, "prepend_scheme": "never"}]:
            kinds, normalizer_types = BEFORE_SPACE, {"NFC", "NFKC"}
        case [{"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}]:
            kinds, normalizer_types = BEFORE_SPACE | AFTER_LETTER, {"NFC"}
        case [
            {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}},
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ] if is_named_pattern(pattern):
            kinds, normalizer_types = BEFORE_SPACE | AFTER_LETTER, {"NFC"}
        case _:
            return 0
    if any(item["type"] not in normalizer_types for item in flatten_component(spec["normalizer"])):
        return 0
    if all(token["special"] for token in spec["added_tokens"]):
        return kinds
    # Text is then matched against every added token, which can span a cut or look across it.
    for token in spec["added_tokens"]:
        if " " in token["content"].lstrip(" ") or token["rstrip"] or token["single_word"]:
            return 0
    return kinds & BEFORE_SPACE
