"""Splits documents into the words that trainers count, with kernels or with `tokenizers`."""

from collections.abc import Callable, Iterator

from distpack.kernels.ragged import Ragged
from distpack.tokenizer.files import Json
from distpack.tokenizer.limits import check_fallback_text_size
from distpack.tokenizer.pre_tokenization.characters import BYTE_ALPHABET
from distpack.tokenizer.pre_tokenization.patterns import UnsupportedPipelineError
from distpack.tokenizer.pre_tokenization.pipeline import Pipeline, build_partial_tokenizer
from distpack.tokenizer.pre_tokenization.text_batch import Spans, TextBatch

type PreTokenizer = Callable[[TextBatch | list[bytes]], Iterator[Spans]]


def _build_fallback_pre_tokenizer(spec: Json, fallback_reason: str) -> PreTokenizer:
    backend_tokenizer = build_partial_tokenizer(
        normalizer=spec["normalizer"], pre_tokenizer=spec["pre_tokenizer"]
    )
    bytes_by_code_point = dict(zip(BYTE_ALPHABET.tolist(), range(256)))

    def iter_words(text: str) -> Iterator[bytes]:
        normalizer, pre_tokenizer = backend_tokenizer.normalizer, backend_tokenizer.pre_tokenizer
        if normalizer:
            text = normalizer.normalize_str(text)
        words_and_offsets = pre_tokenizer.pre_tokenize_str(text) if pre_tokenizer else [(text, 0)]
        for word, _ in words_and_offsets:
            if spec["model"]["type"] == "BPE":
                yield word.translate(bytes_by_code_point).encode("latin-1", "ignore")
            else:
                yield word.encode()

    def split_documents(texts: TextBatch | list[bytes]) -> Iterator[Spans]:
        documents = texts.to_documents() if isinstance(texts, TextBatch) else texts
        max_document_bytes = max(map(len, documents), default=0)
        check_fallback_text_size(max_document_bytes, f"a tokenizer with {fallback_reason}")
        words = [word for document in documents for word in iter_words(document.decode()) if word]
        yield Spans.from_ragged(Ragged.from_bytes(words))

    return split_documents


def build_pre_tokenizer(spec: Json) -> tuple[PreTokenizer, str | None]:
    """Return a function from documents to the words of each window, and the fallback reason.

    The reason is None if the function uses the kernels rather than `tokenizers`.
    """
    try:
        pipeline = Pipeline(spec, lambda: spec["safe_split"])
    except UnsupportedPipelineError as error:
        return _build_fallback_pre_tokenizer(spec, str(error)), str(error)

    def split_documents(texts: TextBatch | list[bytes]) -> Iterator[Spans]:
        batch = texts if isinstance(texts, TextBatch) else TextBatch.from_documents(texts)
        return pipeline.split_words(batch)[0]

    return split_documents, None
