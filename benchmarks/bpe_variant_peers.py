"""The timed workloads of `benchmarks.bpe_variants`. Each prints its seconds, without imports."""

import json
import sys
import time
from itertools import batched
from pathlib import Path

import orjson
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from benchmarks.peers import VOCAB_SIZE, Workload, iter_texts


def _load_untrained_tokenizer(tokenizer_path: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = Tokenizer.from_file(tokenizer_path).pre_tokenizer
    return tokenizer


def prepare_train_phrase_bpe(corpus: str, tokenizer_path: str) -> Workload:
    tokenizer = _load_untrained_tokenizer(tokenizer_path)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE, initial_alphabet=alphabet, show_progress=False
    )
    return lambda: tokenizer.train_from_iterator(iter_texts(corpus, orjson.loads), trainer)


def prepare_train_parity_bpe(job_path: str, tokenizer_path: str) -> Workload:
    sources = json.loads(Path(job_path).read_bytes())["sources"]
    expected_merges = json.loads(Path(tokenizer_path).read_bytes())["model"]["merges"]
    tokenizer = _load_untrained_tokenizer(tokenizer_path)
    trainer = trainers.ParityBpeTrainer(
        num_merges=len(expected_merges),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )

    def train_tokenizer() -> None:
        iterators = [iter_texts(source["path"], orjson.loads) for source in sources]
        ratios = [source["parity_ratio"] for source in sources]
        trainer.train_from_iterator(tokenizer, iterators, ratio=ratios)
        if json.loads(tokenizer.to_str())["model"]["merges"] != expected_merges:
            raise RuntimeError(f"ParityBpeTrainer's merges differ from those in {tokenizer_path}")

    return train_tokenizer


def prepare_encode_tokenizers(corpus: str, tokenizer_path: str) -> Workload:
    def encode_corpus() -> None:
        tokenizer = Tokenizer.from_file(tokenizer_path)
        for batch in batched(iter_texts(corpus, orjson.loads), 4096, strict=False):
            tokenizer.encode_batch_fast(list(batch), add_special_tokens=False)

    return encode_corpus


if __name__ == "__main__":
    run_workload = globals()[f"prepare_{sys.argv[1]}"](*sys.argv[2:])
    start_time = time.perf_counter()
    run_workload()
    print(f"\n{time.perf_counter() - start_time}")
