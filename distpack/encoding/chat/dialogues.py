"""Encodes chat and preference records to token ids and labels."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np

from distpack.config import EncodingConfig
from distpack.corpus.reader import RecordBatch, RecordParser
from distpack.encoding.batches import count_trained_tokens
from distpack.encoding.chat.control_tokens import Sample, build_encoder_input
from distpack.encoding.chat.conversations import ConversationParser
from distpack.encoding.chat.records import RecordRenderer, RenderedRecord
from distpack.encoding.chat.span_breaks import find_break, insert_breaks, remove_breaks
from distpack.errors import DistpackError
from distpack.formats.chunks import IGNORE_INDEX, DocumentBatch, build_document_batch
from distpack.kernels.ragged import Ragged, get_indices_within_lists, lengths_to_offsets
from distpack.tokenizer.encoder import build_encoder
from distpack.tokenizer.files import TokenizerFiles
from distpack.tokenizer.pre_tokenization.text_batch import TextBatch

_MAX_CACHED_TEXT_BYTES = 64  # a shorter text is typically a role header, which recurs


def _get_common_prefix_length(arrays: list[np.ndarray]) -> int:
    length = min(map(len, arrays))
    mismatches = [array[:length] != arrays[0][:length] for array in arrays[1:]]
    return int(np.append(np.logical_or.reduce(mismatches), True).argmax())


class DialogueEncoder:
    """The `RecordEncoder` of the chat and preference tasks."""

    def __init__(self, tokenizer: TokenizerFiles, config: EncodingConfig) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._renderer = RecordRenderer(tokenizer, config)
        self._control_tokens = self._renderer.control_tokens
        self._encoder = build_encoder(
            self._control_tokens.spec, "characters" in config.allow_dropped
        )
        self.fallback_reason = self._encoder.fallback_reason
        self._breaks_at_spans = config.breaks_at_spans
        self.counts = Counter[str]()
        self._encode_text_cached = lru_cache(1024)(self._encode_text)

    def validate_template(self, text_markers: tuple[str, ...]) -> None:
        """Raise if the template does not suit the tokenizer. `text_markers` need not be tokens."""
        for renderer in self._renderer.template_renderers.values():
            markers = renderer.delimiters.find_unknown_markers()
            if markers := [marker for marker in markers if marker not in text_markers]:
                raise DistpackError(
                    f"The chat template writes markers that are not tokens of this tokenizer: "
                    f"{' '.join(markers)}. Add them to the tokenizer, or pass a template that "
                    "suits it with --chat-template. If the model reads them as plain text, list "
                    "them in --allow-markers."
                )
            self._check_matches_backend(renderer.delimiters.probe_text)

    def _check_matches_backend(self, text: bytes) -> None:
        """Raise if the ids of a probe chat differ from those of the backend tokenizer.

        This class matches control tokens before normalization; a few old tokenizers do so after it.
        """
        encoding = self._tokenizer.backend_tokenizer.encode(text.decode(), add_special_tokens=False)
        if self._encode_text(text, "") != encoding.ids:
            raise DistpackError(
                "This tokenizer's control tokens depend on the surrounding text, so its ids cannot "
                'be reproduced. Set their "normalized" and "single_word" to false in '
                "tokenizer.json."
            )

    def _encode_text(self, text: bytes, escape_character: str) -> list[int]:
        matches = self._control_tokens.find_matches(text)
        texts = TextBatch.from_documents([build_encoder_input(text, matches, escape_character)])
        return self._encoder.encode(texts, [match[2] for match in matches]).flat.tolist()

    def build_parser(self, text_field: str) -> RecordParser:
        parser = ConversationParser(self._config, text_field)
        return RecordParser(parser.fields, partial(self._renderer.render_record, parser))

    def _find_token_position(
        self,
        sample: Sample,
        escape_character: str,
        ids: np.ndarray,
        control_positions: list[int],
        offset: int,
    ) -> tuple[int, bool]:
        """Return the position of the token that contains byte `offset`, and if it starts there.

        No token spans a control token, so only the text from the preceding one is encoded again.
        """
        if self._breaks_at_spans and (break_index := find_break(sample, offset)) is not None:
            return control_positions[break_index], True
        control_index = bisect_left(sample.control_tokens, (offset,)) - 1
        start = position = 0
        if control_index >= 0:
            start, end, _ = sample.control_tokens[control_index]
            position = control_positions[control_index]
            if offset <= end:
                # The remainder of the match may be only whitespace that the control token strips.
                is_inside_token = bool(sample.text[offset:end].strip())
                return (position, False) if is_inside_token else (position + 1, True)
        while offset < len(sample.text) and sample.text[offset] & 0xC0 == 0x80:
            offset -= 1  # a UTF-8 continuation byte
        is_short = offset - start < _MAX_CACHED_TEXT_BYTES
        encode_text = self._encode_text_cached if is_short else self._encode_text
        prefix_ids = encode_text(sample.text[start:offset], escape_character)
        actual_ids = ids[position : position + len(prefix_ids)].tolist()
        if prefix_ids == actual_ids:
            return position + len(prefix_ids), True
        for index, (prefix_id, actual_id) in enumerate(zip(prefix_ids, actual_ids)):
            if prefix_id != actual_id:
                return position + index, False
        return position + len(actual_ids), False

    def _encode_samples(self, records: list[RenderedRecord]) -> tuple[Ragged, np.ndarray]:
        """Return the ids of each sample, and the labels that align with their flat values."""
        samples = [
            (sample, record.escape_character) for record in records for sample in record.samples
        ]
        if self._breaks_at_spans:
            samples = [(insert_breaks(sample), character) for sample, character in samples]
        encoder_inputs = [
            build_encoder_input(sample.text, sample.control_tokens, escape_character)
            for sample, escape_character in samples
        ]
        control_ids = [match[2] for sample, _ in samples for match in sample.control_tokens]
        encoded = self._encoder.encode(TextBatch.from_documents(encoder_inputs), control_ids)
        self.dropped_character_count = self._encoder.dropped_character_count
        ids = Ragged(encoded.flat.copy(), encoded.offsets)
        labels = np.full(len(ids.values), IGNORE_INDEX, np.int32)
        batch_control_positions = self._encoder.control_token_positions.tolist()
        control_start = 0
        sample_bounds = pairwise(ids.offsets.tolist())
        for (sample, escape_character), (start, end) in zip(samples, sample_bounds):
            control_end = control_start + len(sample.control_tokens)
            control_positions = [
                position - start for position in batch_control_positions[control_start:control_end]
            ]
            control_start = control_end
            sample_ids, sample_labels = ids.values[start:end], labels[start:end]
            for start_offset, end_offset in sample.trained_spans:
                label_start, _ = self._find_token_position(
                    sample, escape_character, sample_ids, control_positions, start_offset
                )
                label_end, is_token_boundary = self._find_token_position(
                    sample, escape_character, sample_ids, control_positions, end_offset
                )
                if not is_token_boundary:
                    label_end += 1
                sample_labels[label_start:label_end] = sample_ids[label_start:label_end]
        if self._breaks_at_spans:
            positions = np.array(batch_control_positions, np.int64)
            return remove_breaks(ids, labels, [sample for sample, _ in samples], positions)
        return ids, labels

    def _iter_branch_ranges(
        self, ids: Ragged, labels: np.ndarray, sample_indices: range
    ) -> Iterator[range]:
        """Yield the token range of one record's shared prompt, then that of each branch."""
        offsets = ids.offsets[sample_indices.start : sample_indices.stop + 1].tolist()
        prompt_length = 0
        if self._config.layout == "shared":
            first_target_positions = (
                int((labels[start:end] != IGNORE_INDEX).argmax())
                for start, end in pairwise(offsets)
            )
            common_length = _get_common_prefix_length(list(map(ids.get_list, sample_indices)))
            prompt_length = min(common_length, *first_target_positions)
        yield range(offsets[0], offsets[0] + prompt_length)
        yield from (range(start + prompt_length, end) for start, end in pairwise(offsets))

    def encode(self, batch: RecordBatch) -> tuple[DocumentBatch, int]:
        self.counts = Counter()
        documents, text_bytes = self._encode_records(batch)
        self.counts.update(count_trained_tokens(documents))
        return documents, text_bytes

    def _encode_records(self, batch: RecordBatch) -> tuple[DocumentBatch, int]:
        records: list[RenderedRecord] = batch.items
        for record in records:
            if record.counts:
                self.counts.update(record.counts)
        ids, labels = self._encode_samples(records)
        sample_counts = np.array([len(record.samples) for record in records])
        hashes = np.array([record.content_hash for record in records], np.uint64)
        has_samples = sample_counts > 0
        sample_counts = sample_counts[has_samples]
        record_columns = [
            column[has_samples]
            for column in (hashes, batch.file_range_indices, batch.record_indices)
        ]
        text_bytes = sum(len(sample.text) for record in records for sample in record.samples)
        if self._config.task == "chat":
            last_sample_lengths = ids.lengths[np.cumsum(sample_counts) - 1]
            self.counts["extra_sample_tokens"] += len(labels) - int(last_sample_lengths.sum())
            sample_columns = (np.repeat(column, sample_counts) for column in record_columns)
            return build_document_batch(ids, *sample_columns, labels=labels), text_bytes
        # A preference record is one document: the shared prompt (branch -1), then each branch.
        branch_spans = [
            (token_range.start, len(token_range), branch_id)
            for start, end in pairwise(lengths_to_offsets(sample_counts).tolist())
            for branch_id, token_range in enumerate(
                self._iter_branch_ranges(ids, labels, range(start, end)), -1
            )
        ]
        starts, lengths, branch_ids = np.array(branch_spans, np.int64).reshape(-1, 3).T
        positions = np.repeat(starts, lengths) + get_indices_within_lists(lengths)
        document_offsets = lengths_to_offsets(lengths)[lengths_to_offsets(sample_counts + 1)]
        document_ids = Ragged(ids.values[positions], document_offsets)
        columns = {"labels": labels[positions], "branch_ids": np.repeat(branch_ids, lengths)}
        return build_document_batch(document_ids, *record_columns, **columns), text_bytes
