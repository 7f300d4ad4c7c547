"""One encoder for each task, which parses records and converts batches of them to documents."""

from collections import Counter
from typing import Protocol

from distpack.config import EncodingConfig
from distpack.corpus.reader import RecordBatch, RecordParser, build_text_parser
from distpack.encoding.fim.encoder import FimEncoder
from distpack.encoding.fim.specs import reserve_tokens
from distpack.encoding.token_ids import TokenIdsEncoder
from distpack.formats.chunks import DocumentBatch, build_document_batch
from distpack.kernels.text_array import TextArray
from distpack.tokenizer.encoder import build_encoder
from distpack.tokenizer.files import Json, TokenizerFiles
from distpack.tokenizer.pre_tokenization.text_batch import DOCUMENT_END, TextBatch


class RecordEncoder(Protocol):
    fallback_reason: str | None
    dropped_character_count: int  # in the last batch
    counts: Counter[str]  # in the last batch, by the name of a `Ledger` or `Health` field

    def build_parser(self, text_field: str) -> RecordParser: ...

    def encode(self, batch: RecordBatch) -> tuple[DocumentBatch, int]:
        """Return the documents and their text byte count. The next call may overwrite the ids."""


def _allow_special_tokens(spec: Json, allowed_tokens: tuple[str, ...]) -> Json:
    """Return a spec with which the text of each of `allowed_tokens` is encoded as that token."""
    tokens = [
        {**token, "special": False} if token["content"] in allowed_tokens else token
        for token in spec["added_tokens"]
    ]
    return {**spec, "added_tokens": tokens}


def _build_text_spec(tokenizer: TokenizerFiles, config: EncodingConfig) -> Json:
    spec = _allow_special_tokens(tokenizer.spec, config.allowed_markers)
    return reserve_tokens(spec, config.fim.tokens) if config.fim else spec


class TextEncoder:
    build_parser = staticmethod(build_text_parser)

    def __init__(self, tokenizer: TokenizerFiles, config: EncodingConfig) -> None:
        spec = _build_text_spec(tokenizer, config)
        self.counts = Counter[str]()
        self._encoder = build_encoder(spec, "characters" in config.allow_dropped)
        self.fallback_reason = self._encoder.fallback_reason

    def encode(self, batch: RecordBatch) -> tuple[DocumentBatch, int]:
        texts = TextArray.from_texts(batch.items)
        text_batch = TextBatch(*texts.join_texts(DOCUMENT_END))
        ids = self._encoder.encode(text_batch)
        self.dropped_character_count = self._encoder.dropped_character_count
        documents = build_document_batch(
            ids, texts.hash_texts(), batch.file_range_indices, batch.record_indices
        )
        return documents, text_batch.size - ids.size


def build_record_encoder(tokenizer: TokenizerFiles, config: EncodingConfig) -> RecordEncoder:
    if config.fim and config.fim.rate:
        allow_dropped = "characters" in config.allow_dropped
        return FimEncoder(_build_text_spec(tokenizer, config), config.fim, allow_dropped)
    if config.task == "text":
        return TextEncoder(tokenizer, config)
    if config.task == "tokens":
        return TokenIdsEncoder(tokenizer, config)
    from distpack.encoding.chat.dialogues import DialogueEncoder

    return DialogueEncoder(tokenizer, config)
