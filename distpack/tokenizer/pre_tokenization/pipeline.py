"""Compiles the normalizer, pre-tokenizer and added tokens of a `tokenizer.json` to kernel steps."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import msgspec
import numpy as np
from tokenizers import Tokenizer

from distpack.kernels.ragged import BufferPool
from distpack.tokenizer.files import Json
from distpack.tokenizer.pre_tokenization.added_tokens import AddedTokens
from distpack.tokenizer.pre_tokenization.automaton import SpanSelector
from distpack.tokenizer.pre_tokenization.character_sets import DIGIT, NOT_WORD, PUNCTUATION, SPACE
from distpack.tokenizer.pre_tokenization.normalizer import Normalizer
from distpack.tokenizer.pre_tokenization.patterns import (
    SPLIT_PATTERNS,
    UnsupportedPipelineError,
    escape_literal,
)
from distpack.tokenizer.pre_tokenization.splitter import Splitter
from distpack.tokenizer.pre_tokenization.text_batch import (
    DOCUMENT_END,
    FIRST_SEPARATOR,
    NORMALIZED_TOKEN,
    RAW_TOKEN,
    WORD_BREAK,
    Spans,
    TextBatch,
    iter_separator_positions,
    replace_spans,
)

type Step = Callable[[TextBatch], TextBatch]

_ANY_CHARACTER = r"[\s\S]"
_CLUSTER_NORMALIZER_TYPES = {
    *("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents"),
    *("BertNormalizer", "Precompiled", "Nmt"),
}


def flatten_component(component: Json | None) -> Iterator[Json]:
    """Yield `component`, or its children if it is a Sequence, with nested sequences flattened."""
    if component and component["type"] == "Sequence":
        (children,) = (value for value in component.values() if isinstance(value, list))
        for child in children:
            yield from flatten_component(child)
    elif component:
        yield component


def is_byte_level(spec: Json) -> bool:
    return any(
        component["type"] == "ByteLevel"
        for component in flatten_component(spec.get("pre_tokenizer"))
    )


def build_partial_tokenizer(**components: Any) -> Tokenizer:
    """Return a tokenizer with `components` and an empty model, which is fast to load."""
    model = {"type": "BPE", "vocab": {}, "merges": []}
    return Tokenizer.from_buffer(msgspec.json.encode({"model": model, **components}))


def _get_pattern(component: Json) -> str:
    pattern = component["pattern"]
    return pattern.get("Regex") or escape_literal(pattern.get("String", ""))


def _build_negated_run_pattern(*atoms: str) -> str:
    return "(?:" + "".join(f"(?!{atom})" for atom in atoms) + _ANY_CHARACTER + ")+"


def _build_cluster_step(*components: Json) -> Step:
    sequence = {"type": "Sequence", "normalizers": components}
    return Normalizer(build_partial_tokenizer(normalizer=sequence).normalizer)


def _build_replace_step(pattern: str, content: str) -> Step:
    splitter, buffers = Splitter(pattern, "matches"), BufferPool()

    def apply_step(batch: TextBatch) -> TextBatch:
        matches = splitter.iter_spans(batch, selected=True)
        return replace_spans(batch, matches, content.encode(), buffers)

    return apply_step


def _build_prepend_step(prefix: str, *, unless_present: bool, first_only: bool = False) -> Step:
    """Return a step that inserts `prefix` before each span of text between separators."""
    buffers, prefix_bytes = BufferPool(), prefix.encode()

    def iter_insertion_points(batch: TextBatch) -> Iterator[Spans]:
        for window_index, positions in enumerate(iter_separator_positions(batch, buffers)):
            if first_only:
                positions = positions[batch.data[positions] == DOCUMENT_END]
            starts = positions[positions < batch.size - 1] + 1
            if window_index == 0:
                starts = np.concatenate([[0], starts])
            needs_prefix = batch.data[starts] < FIRST_SEPARATOR
            if unless_present:
                byte_mismatches = [
                    batch.data[starts + i] != byte for i, byte in enumerate(prefix_bytes)
                ]
                needs_prefix &= np.logical_or.reduce(byte_mismatches)
            starts = starts[needs_prefix]
            yield Spans(batch.data, starts, starts)

    return lambda batch: replace_spans(batch, iter_insertion_points(batch), prefix_bytes, buffers)


def _build_word_break_step(splitter: Splitter) -> Step:
    """Return a step that inserts WORD_BREAK between words, for an intermediate split."""
    buffers = BufferPool()

    def iter_gaps(batch: TextBatch) -> Iterator[Spans]:
        previous_end = 0
        for data, starts, ends in splitter.iter_spans(batch):
            gap_starts = np.concatenate([[previous_end], ends])
            previous_end = gap_starts[-1]
            yield Spans(data, gap_starts[:-1], starts)

    return lambda batch: replace_spans(batch, iter_gaps(batch), bytes([WORD_BREAK]), buffers)


def _iter_normalizer_steps(normalizer: Json | None) -> Iterator[Step]:
    groups = groupby(
        flatten_component(normalizer),
        lambda component: component["type"] in _CLUSTER_NORMALIZER_TYPES,
    )
    for is_cluster_normalizer, group in groups:
        if is_cluster_normalizer:
            yield _build_cluster_step(*group)
            continue
        for component in group:
            if component["type"] == "Prepend":
                yield _build_prepend_step(component["prepend"], unless_present=False)
            elif component["type"] == "Replace":
                yield _build_replace_step(_get_pattern(component), component["content"])
            elif component["type"] == "Strip" and not component["strip_left"]:
                if component["strip_right"]:
                    yield _build_replace_step(f"{SPACE}+(?!{_ANY_CHARACTER})", "")
            else:
                raise UnsupportedPipelineError(f"the {component['type']} normalizer")


def _get_split_rule(component: Json) -> tuple[str, SpanSelector]:
    """Return the pattern that is equivalent to a pre-tokenizer, and the spans that it removes."""
    match component:
        case {"type": "Split", "behavior": "Isolated"}:
            return _get_pattern(component), "nothing"
        case {"type": "Split", "behavior": "Removed"}:
            return _get_pattern(component), "gaps" if component["invert"] else "matches"
        case {"type": "WhitespaceSplit"}:
            return _build_negated_run_pattern(SPACE), "gaps"
        case {"type": "Whitespace"}:
            return f"{_build_negated_run_pattern(NOT_WORD)}|(?:(?!{SPACE}){NOT_WORD})+", "gaps"
        case {"type": "BertPreTokenizer"}:
            return f"{PUNCTUATION}|{_build_negated_run_pattern(SPACE, PUNCTUATION)}", "gaps"
        case {"type": "Punctuation", "behavior": "Isolated"}:
            return PUNCTUATION, "nothing"
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return f"{PUNCTUATION}+", "nothing"
        case {"type": "Digits"}:
            return DIGIT if component["individual_digits"] else f"{DIGIT}+", "nothing"
    raise UnsupportedPipelineError(f"an unsupported {component['type']} pre-tokenizer")


def _iter_pre_tokenizer_steps(spec: Json) -> Iterator[Step | Splitter]:
    components = list(flatten_component(spec.get("pre_tokenizer")))
    for index, component in enumerate(components):
        if component["type"] == "ByteLevel":
            if index < len(components) - 1 or spec["model"]["type"] != "BPE":
                raise UnsupportedPipelineError(
                    "a ByteLevel pre-tokenizer that is not directly followed by a BPE model"
                )
            if component["add_prefix_space"]:
                yield _build_prepend_step(" ", unless_present=True)
            if component.get("use_regex", True):
                yield Splitter(SPLIT_PATTERNS["gpt2"])
        elif component["type"] == "Metaspace":
            replacement, scheme = component["replacement"], component["prepend_scheme"]
            if scheme == "first" and (index or spec.get("normalizer")):
                raise UnsupportedPipelineError(
                    "a Metaspace prefix that depends on the original offsets"
                )
            if not index or components[index - 1]["type"] != "WhitespaceSplit":
                yield _build_replace_step(" ", replacement)
            if scheme != "never":
                yield _build_prepend_step(
                    replacement, unless_present=True, first_only=scheme == "first"
                )
            if component["split"]:
                yield Splitter(f"{escape_literal(replacement)}[^{escape_literal(replacement)}]*")
        else:
            yield Splitter(*_get_split_rule(component))


def _build_added_token_steps(spec: Json, normalized: bool) -> list[AddedTokens]:
    tokens = [token for token in spec.get("added_tokens", ()) if token["normalized"] == normalized]
    if all(token["special"] for token in tokens):
        return []
    normalize_text: Callable[[str], str] = str
    if normalized and spec.get("normalizer"):
        normalizer = build_partial_tokenizer(normalizer=spec["normalizer"]).normalizer
        normalize_text = normalizer.normalize_str
    tokens_by_text = {normalize_text(token["content"]): token for token in tokens}
    return [AddedTokens(tokens_by_text, NORMALIZED_TOKEN if normalized else RAW_TOKEN)]


class Pipeline:
    """Splits batches into words. The constructor may raise `UnsupportedPipelineError`.

    `get_safe_split` returns a pattern whose boundaries no token of the model spans, or None. It is
    used if the pipeline does not end with a split, so that a document is not one long word.
    """

    def __init__(self, spec: Json, get_safe_split: Callable[[], str | None] = lambda: None) -> None:
        steps: list[Step | Splitter | AddedTokens] = [
            *_build_added_token_steps(spec, normalized=False),
            *_iter_normalizer_steps(spec.get("normalizer")),
            *_build_added_token_steps(spec, normalized=True),
            *_iter_pre_tokenizer_steps(spec),
        ]
        if steps and isinstance(last_step := steps[-1], Splitter):
            self._splitter = last_step
            steps.pop()
        else:
            self._splitter = Splitter(get_safe_split() or f"{_ANY_CHARACTER}+")
        self._steps = [
            _build_word_break_step(step) if isinstance(step, Splitter) else step for step in steps
        ]

    def split_words(self, batch: TextBatch) -> tuple[Iterator[Spans], dict[int, np.ndarray]]:
        """Return the words and separators of each window, and the added token ids by separator."""
        ids_by_separator: dict[int, np.ndarray] = {}
        for step in self._steps if batch.size else ():
            if isinstance(step, AddedTokens):
                batch = step.replace_tokens(batch, ids_by_separator)
            else:
                batch = step(batch)
        return self._splitter.iter_spans(batch), ids_by_separator
