"""Validates and converts records that are already tokenized."""

from collections import Counter
from typing import Any

import numpy as np

from distpack.config import EncodingConfig
from distpack.corpus.blocks import MISSING
from distpack.corpus.reader import MissingFieldError, RecordBatch, RecordParser
from distpack.encoding.batches import count_trained_tokens, hash_items
from distpack.errors import InvalidRecordError
from distpack.formats.chunks import IGNORE_INDEX, DocumentBatch, build_document_batch
from distpack.kernels.ragged import Ragged, lengths_to_offsets
from distpack.tokenizer.files import TokenizerFiles, get_id_dtype, get_max_token_id

MASK_FIELDS = ("completion_mask", "assistant_masks", "loss_mask")


def _check_length(name: str, values: Any, ids: np.ndarray) -> None:
    if len(values) != len(ids):
        raise InvalidRecordError(
            f"input_ids has length {len(ids):,}, but {name} has length {len(values):,}. "
            "Provide one value for each id"
        )


def _parse_mask(name: str, values: Any) -> np.ndarray:
    is_numeric = isinstance(values, list) and set(map(type, values)) <= {int, bool, float}
    if not is_numeric or not set(values) <= {0, 1}:
        raise InvalidRecordError(
            f"{name} must be a list of 0 and 1, because a token is either trained or not. Fix it"
        )
    return np.array(values, bool)


class TokenIdsEncoder:
    """The `RecordEncoder` of the tokens task."""

    fallback_reason: str | None = None
    dropped_character_count = 0

    def __init__(self, tokenizer: TokenizerFiles, config: EncodingConfig) -> None:
        self._dtype = get_id_dtype(tokenizer.spec)
        self._max_token_id = get_max_token_id(tokenizer.spec)
        self._start_token_ids, self._stop_token_ids = config.start_token_ids, config.stop_token_ids
        self.counts = Counter[str]()

    def _parse_id_list(self, name: str, values: Any) -> np.ndarray:
        if not isinstance(values, list) or set(map(type, values)) - {int}:
            raise InvalidRecordError(f"{name} must be a list of integers. Fix it")
        try:
            array = np.array(values, np.int64)
        except OverflowError:
            array = np.array([-1])
        token_ids = array[array != IGNORE_INDEX] if name == "labels" else array
        if len(token_ids) and not 0 <= token_ids.min() <= token_ids.max() <= self._max_token_id:
            raise InvalidRecordError(
                f"{name} has an id outside this tokenizer's range, 0 to {self._max_token_id}. "
                "Use the tokenizer that produced it"
            )
        return array

    def _parse_record(
        self, ids: Any, labels: Any, attention_mask: Any, *masks: Any
    ) -> tuple[np.ndarray, np.ndarray] | None:
        if ids is MISSING:
            raise MissingFieldError("input_ids", "Tokenized records require it")
        if ids is None or ids == []:
            return None
        ids = self._parse_id_list("input_ids", ids)
        labels = (
            ids if labels is None or labels is MISSING else self._parse_id_list("labels", labels)
        )
        _check_length("labels", labels, ids)
        for name, values in zip(MASK_FIELDS, masks):
            if values is not None and values is not MISSING:
                _check_length(name, mask := _parse_mask(name, values), ids)
                labels = np.where(mask, labels, IGNORE_INDEX)
        if isinstance(attention_mask, list) and 0 in attention_mask:
            raise InvalidRecordError(
                "attention_mask shows padding in input_ids. Tokenize without padding"
            )
        if self._stop_token_ids and ids[-1] in self._stop_token_ids:
            # Packing appends EOS to every document, so this one would have two.
            ids, labels = (trimmed := ids[:-1]), trimmed if labels is ids else labels[:-1]
        if self._start_token_ids and len(ids) and ids[0] in self._start_token_ids:
            ids, labels = (trimmed := ids[1:]), trimmed if labels is ids else labels[1:]
        return (ids, labels) if len(ids) else None

    def build_parser(self, text_field: str) -> RecordParser:
        fields = ("input_ids", "labels", "attention_mask", *MASK_FIELDS)
        return RecordParser(fields, self._parse_record)

    def encode(self, batch: RecordBatch) -> tuple[DocumentBatch, int]:
        id_arrays, label_arrays = zip(*batch.items)
        offsets = lengths_to_offsets(np.array(list(map(len, id_arrays))))
        documents = build_document_batch(
            Ragged(np.concatenate(id_arrays).astype(self._dtype), offsets),
            hash_items(list(id_arrays)),
            batch.file_range_indices,
            batch.record_indices,
            labels=np.concatenate(label_arrays).astype(np.int32),
        )
        has_default_labels = [labels is ids for ids, labels in batch.items]
        documents.table["first_target"][has_default_labels] = 0
        self.counts = count_trained_tokens(documents)
        return documents, 0
