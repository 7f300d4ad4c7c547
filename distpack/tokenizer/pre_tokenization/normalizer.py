"""Applies a `tokenizers` normalizer at kernel speed by caching its result for each cluster.

A cluster is a character with its adjacent combining marks and invisible characters. Unicode
normalization, lowercasing, BERT's text cleaning and SentencePiece's character maps never depend on
text outside a cluster. A corpus has few distinct clusters, and `tokenizers` normalizes each once.
A cluster that is larger than necessary gives the same result.
"""

import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np

from distpack.kernels.cache import load_or_build_arrays
from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import kernel
from distpack.kernels.ragged import BufferPool, Ragged
from distpack.tokenizer.limits import check_fallback_text_size
from distpack.tokenizer.pre_tokenization import text_batch
from distpack.tokenizer.pre_tokenization.character_sets import CODE_POINT_COUNT
from distpack.tokenizer.pre_tokenization.text_batch import (
    FIRST_SEPARATOR,
    Edits,
    Spans,
    TextBatch,
    apply_edits,
    decode_character,
)
from distpack.tokenizer.pre_tokenization.word_table import WordCache

# Flags of a code point. A cluster that is one _UNCHANGED code point needs no cache lookup.
_JOINS_PREVIOUS, _JOINS_NEXT, _UNCHANGED = 1, 2, 4
_NO_ASCII_MAPPING = 0x80

_JOINING_RANGES = (
    *((0x1100, 0x11FF), (0xA960, 0xA97F), (0xD7B0, 0xD7FF)),  # Hangul jamo
    *((0x1F1E6, 0x1F1FF), (0x1F3FB, 0x1F3FF)),  # flags and skin tones
    *((0x0D4E, 0x0D4E), (0x111C2, 0x111C3), (0x1193F, 0x11941)),  # prepended signs
    *((0x11A3A, 0x11A3A), (0x11A84, 0x11A89), (0x11D46, 0x11D46), (0x11F02, 0x11F02)),
    (0xFFFD, 0xFFFD),  # BERT removes it
)


def _build_joining_flags() -> dict[str, np.ndarray]:
    flags = np.zeros(CODE_POINT_COUNT, np.uint8)
    categories = np.array(
        [unicodedata.category(chr(code_point)) for code_point in range(CODE_POINT_COUNT)], "U1"
    )
    flags[categories == "M"] = _JOINS_PREVIOUS
    flags[categories == "C"] = _JOINS_PREVIOUS | _JOINS_NEXT
    flags[[ord("\t"), ord("\n")]] = 0
    for first, last in _JOINING_RANGES:
        flags[first : last + 1] = _JOINS_PREVIOUS | _JOINS_NEXT
    for code_point in np.flatnonzero(categories != "C").tolist():
        flags[code_point] |= flags[ord(unicodedata.normalize("NFKD", chr(code_point))[0])]
        if unicodedata.combining(chr(code_point)) == 9:  # a virama
            flags[code_point] |= _JOINS_NEXT
    return {"flags": flags}


@kernel
def _find_clusters(
    batch: TextBatch, position: int, flags: np.ndarray, ascii_map: np.ndarray, clusters: Spans
) -> tuple[int, int]:
    """Copy `batch` to `clusters.data`, normalizing one-byte clusters through `ascii_map`.

    Write the spans of the clusters that still need normalizing to `clusters`, from `position` until
    it is full. Return their count and the position at which to continue.
    """
    data = batch.data
    cluster_count = 0
    while position < batch.size and cluster_count < len(clusters.starts):
        # Fast path: a mapped ASCII byte that is followed by another is a complete cluster.
        while (
            ascii_map[data[ix(position)]] | ascii_map[data[ix(position + 1)]]
        ) < _NO_ASCII_MAPPING:
            clusters.data[ix(position)] = ascii_map[data[ix(position)]]
            position += 1
        start, character_count, cluster_flags = position, 0, 0
        while data[ix(position)] < FIRST_SEPARATOR:
            character, size = np.int64(data[ix(position)]), 1
            if character >= 0x80:
                character, size = decode_character(data, position)
            flag = flags[ix(character)]
            if character_count and not flag & _JOINS_PREVIOUS and not cluster_flags & _JOINS_NEXT:
                break
            cluster_flags = cluster_flags | flag if flag & _JOINS_PREVIOUS else flag
            character_count += 1
            position += size
        position += character_count == 0
        for byte_index in range(start, position):
            clusters.data[ix(byte_index)] = data[ix(byte_index)]
        if character_count == 1 and ascii_map[data[ix(start)]] < _NO_ASCII_MAPPING:
            clusters.data[ix(start)] = ascii_map[data[ix(start)]]
        elif character_count > 1 or (character_count == 1 and not cluster_flags & _UNCHANGED):
            clusters.starts[ix(cluster_count)], clusters.ends[ix(cluster_count)] = start, position
            cluster_count += 1
    return cluster_count, position


class Normalizer:
    def __init__(self, normalizer: Any) -> None:
        self._normalize = normalizer.normalize_str
        self._flags = load_or_build_arrays(unicodedata.unidata_version, _build_joining_flags)[
            "flags"
        ]
        self._ascii_map = np.full(256, _NO_ASCII_MAPPING, np.uint8)
        for byte in range(0x80):
            normalized = self._normalize(chr(byte)).encode()
            if len(normalized) == 1 and not self._flags[byte]:
                self._ascii_map[byte] = normalized[0]
        self._cluster_cache = WordCache(self._normalize_clusters, np.uint8)
        self._buffers = BufferPool()

    def _normalize_clusters(self, clusters: Ragged) -> Ragged:
        max_cluster_bytes = int(clusters.lengths.max())
        check_fallback_text_size(max_cluster_bytes, "consecutive combining or control characters")
        normalized_clusters = []
        for cluster in map(bytes.decode, clusters.to_bytes()):
            normalized = self._normalize(cluster)
            if len(cluster) == 1 and normalized == cluster:
                self._flags[ord(cluster)] |= _UNCHANGED
            normalized_clusters.append(normalized.encode())
        return Ragged.from_bytes(normalized_clusters)

    def _iter_edits(self, batch: TextBatch, data: np.ndarray) -> Iterator[Edits]:
        max_cluster_count = min(batch.size, text_batch.WINDOW_BYTES // 4)
        starts, ends = (
            self._buffers.get_buffer(name, max_cluster_count, np.int64)[:max_cluster_count]
            for name in ("starts", "ends")
        )
        position = 0
        while position < batch.size:
            cluster_count, position = _find_clusters(
                batch, position, self._flags, self._ascii_map, Spans(data, starts, ends)
            )
            clusters = Spans(data, starts[:cluster_count], ends[:cluster_count])
            cluster_ids = self._cluster_cache.look_up_words(clusters)
            yield Edits(clusters, self._cluster_cache.results, cluster_ids)

    def __call__(self, batch: TextBatch) -> TextBatch:
        data = text_batch.select_buffers(batch, self._buffers).get_buffer(
            "data", batch.size, np.uint8
        )
        edit_windows = self._iter_edits(batch, data)
        return apply_edits(TextBatch(data, batch.size), edit_windows, self._buffers)
