"""Compares merges and ids with `tokenizers` on a whole corpus, which is too slow for the tests."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import distpack
from benchmarks import peers
from benchmarks.servers import use_loopback_environment
from distpack.tokenizer.encoder import build_encoder
from distpack.tokenizer.files import get_unknown_token, load_tokenizer
from distpack.tokenizer.pre_tokenization.text_batch import TextBatch

_TOKENIZERS1_PROGRAM = """
import json, sys, tokenizers
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[1]).compile()
encodings = tokenizer.encode_batch(json.load(sys.stdin))
print(json.dumps([list(encoding.ids) for encoding in encodings]))
"""


def _iter_batches(corpus: str) -> Iterator[list[str]]:
    return map(list, batched(peers.iter_texts(corpus), 500, strict=False))


def compare_merges(corpus: str, split_pattern: str) -> str:
    with tempfile.TemporaryDirectory() as output_directory:
        distpack.train(
            corpus, output_directory, vocab_size=peers.VOCAB_SIZE, split=split_pattern, quiet=True
        )
        actual = load_tokenizer(output_directory)
    reference = Tokenizer(models.BPE())
    reference.pre_tokenizer = actual.backend_tokenizer.pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=peers.VOCAB_SIZE,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    reference.train_from_iterator(_iter_batches(corpus), trainer)
    is_equal = json.loads(reference.to_str())["model"] == actual.spec["model"]
    return f"{split_pattern}: vocabulary and merges {'are equal' if is_equal else 'DIFFER'}"


def compare_ids(corpus: str, tokenizer_name: str) -> str:
    """Count mismatches, separately where `tokenizers` encodes text as a special token."""
    tokenizer = load_tokenizer(tokenizer_name)
    encoder, reference = build_encoder(tokenizer.spec), tokenizer.backend_tokenizer
    reference.encode_special_tokens = True
    special_ids = {token["id"] for token in tokenizer.spec["added_tokens"] if token["special"]}
    special_ids.discard(reference.token_to_id(get_unknown_token(tokenizer.spec["model"]) or ""))
    document_count = mismatch_count = special_token_mismatch_count = 0
    for batch in _iter_batches(corpus):
        texts = TextBatch.from_documents([text.encode() for text in batch])
        expected_encodings = reference.encode_batch_fast(batch, add_special_tokens=False)
        document_count += len(batch)
        for actual_ids, expected in zip(encoder.encode(texts).tolist(), expected_encodings):
            if actual_ids == expected.ids:
                continue
            if special_ids.isdisjoint(expected.ids):
                mismatch_count += 1
            else:
                special_token_mismatch_count += 1
    return (
        f"{tokenizer_name}: {mismatch_count} of {document_count:,} documents differ, excluding "
        f"{special_token_mismatch_count} with the text of a special token"
    )


def compare_with_tokenizers1(corpus: str, python: str) -> Iterator[str]:
    texts = next(_iter_batches(corpus))
    settings = {"vocab_size": 8000, "train_sample": "3MB", "quiet": True}
    for model in ("bpe", "wordpiece", "wordlevel", "unigram"):
        with tempfile.TemporaryDirectory() as output_directory:
            distpack.train(corpus, output_directory, model=model, **settings)
            command = [python, "-c", _TOKENIZERS1_PROGRAM, Path(output_directory, "tokenizer.json")]
            stdout = subprocess.check_output(command, input=json.dumps(texts), text=True)
            encodings = load_tokenizer(output_directory).backend_tokenizer.encode_batch(texts)
        mismatch_count = sum(
            actual_ids != expected.ids
            for actual_ids, expected in zip(json.loads(stdout), encodings, strict=True)
        )
        yield f"{model} in tokenizers 1.x: {mismatch_count} of {len(texts)} documents differ"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a directory of JSON Lines files")
    parser.add_argument("--splits", nargs="*", default=[], help="split patterns to train with")
    parser.add_argument("--tokenizers", nargs="*", default=[], help="tokenizers to encode with")
    parser.add_argument("--tokenizers1", help="an interpreter with tokenizers 1.x")
    options = parser.parse_args()
    with use_loopback_environment():
        for pattern in options.splits:
            print(compare_merges(options.corpus, pattern), flush=True)
        for name in options.tokenizers:
            print(compare_ids(options.corpus, name), flush=True)
        if options.tokenizers1:
            print(*compare_with_tokenizers1(options.corpus, options.tokenizers1), sep="\n")
