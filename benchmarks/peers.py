"""Runs one peer library as a process: `python peers.py NAME CORPUS OUT [ARGUMENT]`.

Each `prepare_NAME` function does its imports and returns the workload to time. The last line
printed is that time in seconds. `tokenizers1` runs in a separate environment, so this module does
not import distpack.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from itertools import batched
from pathlib import Path

VOCAB_SIZE, SEQ_LEN = 32_000, 2048
LONG_CHAT_SEQ_LEN = 1 << 18  # no chat of 500 turns is truncated

type Workload = Callable[[], object]


def list_files(corpus: str | Path) -> list[str]:
    return sorted(map(str, Path(corpus).iterdir()))


def iter_texts(corpus: str | Path, parse_json: Callable = json.loads) -> Iterator[str]:
    for path in list_files(corpus):
        with open(path, "rb", buffering=1 << 20) as file:
            yield from (parse_json(line)["text"] for line in file)


def prepare_gigabpe(corpus: str, output_directory: str) -> Workload:
    """gigabpe reads plain text, so `corpus` must be a copy without the JSON."""
    from gigabpe import train_tokenizer

    options = {"pretokenizer": "bytelevel", "special_tokens": ["<|endoftext|>"]}
    output_path = f"{output_directory}/tokenizer.json"
    return lambda: train_tokenizer(list_files(corpus), VOCAB_SIZE, output_path, **options)


def prepare_gigatoken(corpus: str, output_directory: str, tokenizer_path: str) -> Workload:
    from gigatoken import JsonlFileSource, ParquetFileSource, Tokenizer

    paths = list_files(corpus)
    source_class = ParquetFileSource if paths[0].endswith(".parquet") else JsonlFileSource
    return lambda: Tokenizer(tokenizer_path).encode_files(source_class(paths))


def prepare_nanotoken(corpus: str, output_directory: str, tokenizer_path: str) -> Workload:
    from nanotoken import JsonlFileSource, Tokenizer

    return lambda: Tokenizer(tokenizer_path).encode_files(JsonlFileSource(list_files(corpus)))


def prepare_snaptokens(corpus: str, output_directory: str, tokenizer_path: str) -> Workload:
    import orjson
    from snaptokens import Tokenizer

    def encode_corpus() -> object:
        tokenizer = Tokenizer.from_file(tokenizer_path)
        batches = batched(iter_texts(corpus, orjson.loads), 4096, strict=False)
        return [tokenizer.encode_batch_flat(list(batch)) for batch in batches]

    return encode_corpus


def prepare_gigatoken_trl(corpus: str, output_directory: str, tokenizer_path: str) -> Workload:
    import awkward
    import pyarrow
    from datasets import Dataset
    from trl import pack_dataset

    encode_corpus = prepare_gigatoken(corpus, output_directory, tokenizer_path)

    def pack_corpus() -> None:
        ids = awkward.to_arrow(encode_corpus(), extensionarray=False)
        dataset = Dataset(pyarrow.table({"input_ids": ids}))
        pack_dataset(dataset, SEQ_LEN, "bfd_split").save_to_disk(output_directory)

    return pack_corpus


def prepare_tokenizers1(corpus: str, output_directory: str, tokenizer_path: str) -> Workload:
    import orjson
    from tokenizers import Tokenizer

    def encode_corpus() -> None:
        tokenizer = Tokenizer.from_file(tokenizer_path).compile()
        encodings = []
        for batch in batched(iter_texts(corpus, orjson.loads), 4096, strict=False):
            encodings += tokenizer.encode_batch(list(batch), add_special_tokens=False)

    return encode_corpus


def prepare_tokenizers(corpus: str, output_directory: str, model_name: str) -> Workload:
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

    tokenizer = Tokenizer(getattr(models, model_name)())
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if model_name == "WordPiece":
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = getattr(trainers, f"{model_name}Trainer")(vocab_size=VOCAB_SIZE)

    def train_tokenizer() -> None:
        tokenizer.train_from_iterator(iter_texts(corpus), trainer)
        tokenizer.save(f"{output_directory}/tokenizer.json")

    return train_tokenizer


def prepare_sentencepiece(corpus: str, output_directory: str) -> Workload:
    """Use plain text and its default pre-tokenization: distpack's slows it several times."""
    from sentencepiece import SentencePieceTrainer

    return lambda: SentencePieceTrainer.train(
        input=list_files(corpus),
        model_prefix=f"{output_directory}/pieces",
        vocab_size=VOCAB_SIZE,
        byte_fallback=True,
        num_threads=2,
        minloglevel=2,
    )


def _prepare_trl_trainer(
    method: str, corpus: str, output_directory: str, tokenizer_directory: str, **options: object
) -> Workload:
    """TRL tokenizes and packs its data set when it constructs the trainer of `method`."""
    import trl
    from datasets import load_dataset
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    config_class, trainer_class = getattr(trl, f"{method}Config"), getattr(trl, f"{method}Trainer")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=2, **sizes))
    arguments = {"ref_model": deepcopy(model)} if method == "DPO" else {}

    def construct_trainer() -> None:
        cache_directory = f"{output_directory}/cache"
        arguments["train_dataset"] = load_dataset(
            "json", data_files=list_files(corpus), split="train", cache_dir=cache_directory
        )
        config = config_class(output_directory, use_cpu=True, dataset_num_proc=2, **options)
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory)
        trainer_class(model, args=config, processing_class=tokenizer, **arguments)

    return construct_trainer


_prepare_trl_sft = partial(_prepare_trl_trainer, "SFT", packing=True, assistant_only_loss=True)
prepare_trl_chat = partial(_prepare_trl_sft, max_length=SEQ_LEN)
prepare_trl_long_chat = partial(_prepare_trl_sft, max_length=LONG_CHAT_SEQ_LEN)
prepare_trl_preference = partial(_prepare_trl_trainer, "DPO", max_length=SEQ_LEN)


if __name__ == "__main__":
    run_workload = globals()[f"prepare_{sys.argv[1]}"](*sys.argv[2:])
    start_time = time.perf_counter()
    run_workload()
    print(f"\n{time.perf_counter() - start_time}")
