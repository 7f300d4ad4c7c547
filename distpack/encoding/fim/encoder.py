"""Encodes a batch of text documents, of which a seeded fraction become fill-in-the-middle examples.

A selected document is divided into segments, and each segment becomes one example. A segment is cut
into a prefix, a middle and a suffix, which are encoded separately and stored in one of two orders:

    PSM: <prefix> PREFIX <suffix> SUFFIX <middle> MIDDLE
    SPM: <prefix> <suffix> SUFFIX <middle> PREFIX MIDDLE

A long document is first encoded in small blocks, whose token counts give segments that nearly fill
a row. Cuts change the count slightly, so an example that is still too long is halved and encoded
again. Where `reuse.py` allows it, the parts are built from the ids of the blocks. Every random
choice is a hash of the seed, the text and the segment's offset in the text.
"""

from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np

from distpack.config import FimConfig
from distpack.corpus.reader import RecordBatch, build_text_parser
from distpack.encoding.fim.cuts import MIN_BLOCK_BYTES, find_cuts, group_blocks, split_into_blocks
from distpack.encoding.fim.reuse import EncodedBlocks
from distpack.encoding.fim.specs import find_safe_cut_kinds, remove_prefix_space
from distpack.errors import InvalidRecordError
from distpack.formats.chunks import EXAMPLE_LENGTHS, DocumentBatch, build_document_batch
from distpack.kernels.hashing import derive_seed, hash_integers, hash_to_unit_interval
from distpack.kernels.ragged import Ragged, lengths_to_offsets
from distpack.kernels.spans import copy_spans, take_lists
from distpack.kernels.text_array import TextArray
from distpack.tokenizer.encoder import Encoder, build_encoder
from distpack.tokenizer.files import Json
from distpack.tokenizer.pre_tokenization.text_batch import DOCUMENT_END, TextBatch

# These constants determine the cuts, so changing one requires a new key for the token cache.
_SEED_KEY = 0xF1F1
_BLOCK_BYTES_DIVISOR = 32  # of the example length
_CUT_MARGIN_TOKENS = 6  # for the tokens that cutting two words adds
_MIN_EXPECTED_BYTES_PER_TOKEN = 2
_SENTINEL_COUNT = 3


class _Segments(NamedTuple):
    """Byte ranges of the batch's buffer, and the document that each belongs to."""

    document_indices: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def take(self, selection: np.ndarray) -> _Segments:
        return _Segments(*(field[selection] for field in self))

    def get_texts(self, documents: TextArray) -> TextArray:
        return TextArray(documents.data, self.starts, self.ends)

    @classmethod
    def concatenate(cls, *segments: _Segments) -> _Segments:
        return cls(*map(np.concatenate, zip(*segments)))


def _encode_texts(encoder: Encoder, texts: TextArray) -> Ragged:
    """Return the ids of each text, in a buffer that the next call may reuse."""
    return encoder.encode(TextBatch(*texts.join_texts(DOCUMENT_END)))


def _halve_segments(documents: TextArray, segments: _Segments) -> _Segments:
    cuts = find_cuts(segments.get_texts(documents), np.full((len(segments.starts), 1), 0.5))[:, 0]
    if (cuts == segments.ends).any():
        raise InvalidRecordError(
            "one of its characters has more tokens than fit in a fill-in-the-middle example. "
            "Increase --seq-len or --fim-length"
        )
    return _Segments.concatenate(segments._replace(ends=cuts), segments._replace(starts=cuts))


def _assemble_examples(parts: Ragged, is_spm: np.ndarray, sentinel_ids: list[int]) -> Ragged:
    """Return the examples of `parts`, which lists each segment's prefix, middle and suffix."""
    part_lengths = parts.lengths.reshape(-1, 3)
    prefix_lengths, _, suffix_lengths = part_lengths.T
    offsets = lengths_to_offsets(part_lengths.sum(axis=1) + _SENTINEL_COUNT)
    suffix_positions = offsets[:-1] + 1 + np.where(is_spm, 0, prefix_lengths)
    middle_positions = suffix_positions + 1 + suffix_lengths
    ids = np.empty(offsets[-1], parts.values.dtype)
    for positions, token_id in zip(
        (offsets[:-1], suffix_positions, middle_positions), sentinel_ids
    ):
        ids[positions] = token_id
    destinations = np.column_stack(
        [
            np.where(is_spm, middle_positions, offsets[:-1]),
            middle_positions + np.where(is_spm, prefix_lengths, 0),
            suffix_positions,
        ]
    )
    copy_spans(parts.values, parts.offsets[:-1], parts.lengths, ids, destinations.ravel() + 1)
    return Ragged(ids, offsets)


class FimEncoder:
    """A `RecordEncoder`. The ids of a document are those of its examples, in the order of its text.

    The column EXAMPLE_LENGTHS has the length of each example and of each other document.
    """

    build_parser = staticmethod(build_text_parser)

    def __init__(self, spec: Json, config: FimConfig, allow_dropped: bool) -> None:
        self._config, self._seed = config, derive_seed(config.seed, _SEED_KEY)
        ids_by_token = {token["content"]: token["id"] for token in spec["added_tokens"]}
        self._sentinel_ids = [ids_by_token[token] for token in config.tokens]
        self._document_encoder = self._part_encoder = build_encoder(spec, allow_dropped)
        if (part_spec := remove_prefix_space(spec)) is not spec:
            self._part_encoder = build_encoder(part_spec, allow_dropped)
        # Dropped characters are counted as parts are encoded, which reused ids would bypass.
        self._safe_cut_kinds = 0 if allow_dropped else find_safe_cut_kinds(part_spec)
        self._blocks: EncodedBlocks | None = None  # of the current batch
        self.fallback_reason = self._document_encoder.fallback_reason
        self.dropped_character_count = 0
        self.counts = Counter[str]()

    def _segment_long_documents(self, documents: TextArray, segments: _Segments) -> _Segments:
        """Divide those of `segments`, which are whole documents, that exceed the example length."""
        if self._config.max_example_length is None:
            return segments
        max_tokens = self._config.max_example_length - _SENTINEL_COUNT
        is_long = segments.ends - segments.starts > max_tokens * _MIN_EXPECTED_BYTES_PER_TOKEN
        if not is_long.any():
            return segments
        long_documents = segments.take(is_long)
        block_bytes = max(max_tokens // _BLOCK_BYTES_DIVISOR, MIN_BLOCK_BYTES)
        blocks, block_offsets, has_safe_end = split_into_blocks(
            long_documents.get_texts(documents), block_bytes, self._safe_cut_kinds
        )
        block_ids = _encode_texts(self._part_encoder, blocks)
        self._blocks = EncodedBlocks.select(blocks, block_ids, has_safe_end)
        first_blocks = group_blocks(
            block_ids.offsets, block_offsets, max_tokens, _CUT_MARGIN_TOKENS
        )
        long_segments = _Segments(
            np.repeat(long_documents.document_indices, np.diff(block_offsets))[first_blocks],
            blocks.starts[first_blocks],
            blocks.ends[np.append(first_blocks[1:], len(blocks)) - 1],
        )
        return _Segments.concatenate(segments.take(~is_long), long_segments)

    def _encode_examples(
        self, documents: TextArray, hashes: np.ndarray, segments: _Segments
    ) -> Ragged:
        indices, starts, ends = segments
        keys = hashes[indices] ^ hash_integers(starts - documents.starts[indices], self._seed)
        fractions = hash_to_unit_interval(keys[:, None] + np.arange(3, dtype=np.uint64), self._seed)
        cuts = np.sort(find_cuts(segments.get_texts(documents), fractions[:, :2]))
        part_starts, part_ends = np.column_stack([starts, cuts]), np.column_stack([cuts, ends])
        parts = TextArray(documents.data, part_starts.ravel(), part_ends.ravel())
        is_spm = fractions[:, 2] < self._config.spm_rate
        encode = partial(_encode_texts, self._part_encoder)
        part_ids = self._blocks.encode_texts(parts, encode) if self._blocks else encode(parts)
        return _assemble_examples(part_ids, is_spm, self._sentinel_ids)

    def _encode_segments(
        self, documents: TextArray, hashes: np.ndarray, segments: _Segments
    ) -> list[tuple[_Segments, Ragged, np.ndarray]]:
        """Return the segments of each attempt, their examples, and the mask of those to keep."""
        attempts, encoder = [], self._part_encoder
        while len(segments.starts):
            examples = self._encode_examples(documents, hashes, segments)
            self.dropped_character_count += encoder.dropped_character_count
            is_long = examples.lengths > (self._config.max_example_length or np.inf)
            # A normalizer can remove every character of a segment.
            attempts.append((segments, examples, ~is_long & (examples.lengths > _SENTINEL_COUNT)))
            segments = segments.take(is_long)
            if encoder.dropped_character_count and is_long.any():  # the next attempt counts them
                self._encode_examples(documents, hashes, segments)
                self.dropped_character_count -= encoder.dropped_character_count
            segments = _halve_segments(documents, segments)
        return attempts

    def encode(self, batch: RecordBatch) -> tuple[DocumentBatch, int]:
        documents = TextArray.from_texts(batch.items)
        hashes = documents.hash_texts()
        is_selected = hash_to_unit_interval(hashes, self._seed) < self._config.rate
        whole = _Segments(np.arange(len(documents)), documents.starts, documents.ends)
        self.dropped_character_count, self._blocks = 0, None
        segments = self._segment_long_documents(documents, whole.take(is_selected))
        attempts = self._encode_segments(documents, hashes, segments)
        plain = whole.take(~is_selected)
        plain_ids = _encode_texts(self._document_encoder, plain.get_texts(documents))
        self.dropped_character_count += self._document_encoder.dropped_character_count

        all_segments, all_ids, masks = zip(*attempts, (plain, plain_ids, plain_ids.lengths > 0))
        segments, kept = _Segments.concatenate(*all_segments), np.flatnonzero(np.concatenate(masks))
        kept = kept[np.lexsort((segments.starts[kept], segments.document_indices[kept]))]
        ids = take_lists(Ragged.concatenate(all_ids), kept)
        example_counts = np.bincount(segments.document_indices[kept], minlength=len(documents))
        self.counts = Counter(
            fim_documents=int(np.count_nonzero(example_counts[is_selected])),
            fim_examples=int(example_counts[is_selected].sum()),
        )
        document_batch = build_document_batch(
            Ragged(ids.values, ids.offsets[lengths_to_offsets(example_counts)]),
            hashes,
            batch.file_range_indices,
            batch.record_indices,
            **{EXAMPLE_LENGTHS: ids.lengths},
        )
        return document_batch, int(documents.lengths.sum())
