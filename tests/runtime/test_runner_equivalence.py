"""Every end-to-end feature writes the same bytes on threads and on Ray.

Add a case to `JOBS` for each new feature. A setting or choice that no case uses fails a test.
"""

import gzip
import json
from typing import get_type_hints

import pytest
from msgspec import inspect
from support.jobs import ROOT, SMOL, run_job
from support.texts import write_jsonl

from benchmarks.faults import read_deterministic_files
from distpack.config import InputConfig, PackingConfig, Source, TrainingConfig

SAMPLE = ROOT / "jobs/sample"
TRAIN = {"command": "train", "vocab_size": 400}
PACK = {"command": "pack", "tokenizer": "{tokenizer}", "seq_len": 96, "shard_tokens": 40_000}
CHAT = PACK | {"tokenizer": SMOL, "seq_len": 160}
SOURCES = [
    {"name": "a", "path": "{corpus}/0.jsonl", "weight": 3, "text_field": "text"},
    {"name": "b", "path": "{corpus}/[12].jsonl", "weight": 1, "replay": True}
    | {"filter": "text >= c"},
]
LANGUAGES = [
    {"name": split, "path": f"{{corpus}}/{index}.jsonl"}
    | {"parallel_text": f"{{data}}/splits/{split}.txt"}
    for index, split in enumerate(("train", "test"))
]
PHASE_SOURCES = [
    {"name": "default", "path": "{corpus}/0.jsonl", "weight": 1},
    {"name": "lines", "path": "{data}/lines.data", "epochs": 1.5}
    | {"input_format": "text", "text_delimiter": r"\n", "overflow": "drop"},
    {"name": "chats", "path": f"{SAMPLE}/chats.jsonl", "epochs": 1}
    | {"task": "chat", "field_map": ["label="], "overflow": "truncate"},
]
JOBS = {
    "bpe": PACK
    | {"command": "run", "tokenizer": None, "vocab_size": 400, "model": "bpe", "split": "gpt2"}
    | {"validation": 0.1, "seed": 3, "format": "parquet", "strategy": "optimal"},
    "wordpiece": TRAIN | {"model": "wordpiece", "min_frequency": 2, "max_words": 900},
    "wordlevel": TRAIN
    | {"model": "wordlevel", "special_tokens": ["[UNK]"], "train_sample": 50_000},
    "unigram": TRAIN | {"model": "unigram", "vocab_size": 600, "inputs": None, "sources": SOURCES},
    "threads-in-a-task": PACK
    | {"command": "run", "tokenizer": None, "vocab_size": 400, "inputs": "{data}/text.jsonl.gz"}
    | {"split_pattern": r" ?\w+|\s+", "max_digits": 2, "reserved_tokens": 3},
    "superbpe": TRAIN | {"model": "superbpe", "transition_size": 330, "superword_sample": 150_000},
    "parity-bpe": TRAIN
    | {"model": "parity-bpe", "inputs": None, "sources": LANGUAGES, "global_merges": 9}
    | {"parity_variant": "window", "parity_window_size": 9, "parity_alpha": 1.5},
    "parity-ratio": TRAIN
    | {"model": "parity-bpe", "inputs": None}
    | {"sources": [source | {"parity_ratio": source["weight"]} for source in SOURCES]},
    "like": TRAIN | {"like": "{tokenizer}", "max_token_length": 5},
    "extend": TRAIN
    | {"extend": "{tokenizer}", "vocab_size": 700, "trainer": "{data}/trainer.json"},
    "mix": PACK
    | {"inputs": None, "sources": SOURCES, "token_budget": 90_000, "max_epochs": 9}
    | {"strategy": "best-fit", "max_sequences": 3, "overflow": "split"},
    "fim": PACK
    | {"command": "run", "tokenizer": None, "vocab_size": 400, "inputs": None}
    | {"sources": [SOURCES[0] | {"fim_rate": 1}, SOURCES[1]], "fim_rate": 0.3, "fim_spm_rate": 0.2}
    | {"fim_tokens": ["<P>", "<S>", "<M>"], "fim_length": 80, "max_epochs": 9},
    "first-fit": PACK
    | {"strategy": "first-fit", "overflow": "drop", "min_length": 9}
    | {"sequence_multiple": 8},
    "similar-length": PACK | {"strategy": "similar-length", "shuffle": False},
    "concat": PACK | {"filter": "text < t", "strategy": "concat", "separator": "a", "eos": "b"},
    "megatron": PACK | {"format": "megatron", "validation": 0.1},
    "bin": PACK | {"format": "bin", "validation": 0.1, "bos": "a"},
    "rejects": PACK
    | {"inputs": "{data}/invalid.data", "input_format": "json", "text_field": "body"}
    | {"skip_bad": True, "strategy": "random"},
    "dropped characters": CHAT
    | {"inputs": "{data}/control.jsonl", "allow_dropped": ["characters"]},
    "near-duplicates": PACK
    | {"inputs": ["{corpus}", "{data}/text.jsonl.gz"], "dedup": "near", "dedup_threshold": 0.6}
    | {"decontaminate": ["{corpus}/1.jsonl"], "decontaminate_ngram": 20},
    "converted": PACK | {"tokenizer": "{data}/vocab.txt"},
    "text-split": PACK
    | {"inputs": "{data}/splits", "input_split": "test", "text_delimiter": r"\n"}
    | {"token_budget": 50},
    "tokens": PACK | {"inputs": "{data}/ids.jsonl", "task": "tokens", "overflow": "error"},
    "chat": CHAT
    | {"inputs": f"{SAMPLE}/chats.jsonl", "task": "chat", "overflow": "truncate"}
    | {"chat_template": "{data}/chat.jinja", "template_args": {"prefix": "On "}}
    | {"template_date": "2026-01-02", "allow_markers": []},
    "phase": CHAT
    | {"inputs": None, "sources": PHASE_SOURCES, "after": ["{data}/phase"], "token_budget": 3000},
    "last-turn": CHAT
    | {"inputs": f"{SAMPLE}/chats.jsonl", "task": "chat", "train_turns": "last"}
    | {"field_map": ["label="], "allow_dropped": ["tools"], "overflow": "truncate"},
    "all-turns": CHAT
    | {"inputs": f"{SAMPLE}/chats.jsonl", "task": "chat", "train_turns": "all"}
    | {"overflow": "truncate"},
    "preference": CHAT
    | {"inputs": f"{SAMPLE}/preferences.jsonl", "task": "preference", "dedup": "exact"},
    "duplicated": CHAT
    | {"inputs": f"{SAMPLE}/preferences.jsonl", "task": "preference", "layout": "duplicated"}
    | {"seq_len": 320, "keep_fields": ["prompt"]},
}
# These choose a parser or a pattern inside one task, so one of their values is enough.
SETTINGS_WITH_EQUIVALENT_CHOICES = {"input_format", "split"}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, corpus):
    directory = tmp_path_factory.mktemp("data")
    (directory / "text.jsonl.gz").write_bytes(gzip.compress(8 * (corpus / "0.jsonl").read_bytes()))
    write_jsonl(directory / "invalid.data", [{"body": "valid"}, {"body": 1}, {"body": "text"}])
    write_jsonl(directory / "ids.jsonl", [{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}] * 40)
    write_jsonl(directory / "control.jsonl", ["a\x04b"] * 3)
    (directory / "vocab.txt").write_text("\n".join(["[UNK]", "[CLS]", "[SEP]", "a", "##a", "the"]))
    (directory / "lines.data").write_text("".join(f"Line {n}.\n" for n in range(30)))
    (directory / "splits").mkdir()
    for split in ("train", "test"):
        (directory / f"splits/{split}.txt").write_text(f"A line of the {split} split.\n" * 30)
    (directory / "trainer.json").write_text('{"BpeTrainer": {"min_frequency": 2}}')
    (directory / "chat.jinja").write_text(
        "{{ prefix }}{{ strftime_now('%F') }}{% for message in messages %}<|im_start|>"
        "{{ message.role }}\n{{ message.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    settings = {"tokenizer": SMOL, "seq_len": 64, "token_budget": 2000, "validation": 20}
    run_job("pack", corpus / "0.jsonl", directory / "phase", **settings)
    return directory


@pytest.fixture(scope="module")
def ray_connection(cluster):
    import ray

    with ray.init(cluster.environment["RAY_ADDRESS"], logging_level="ERROR", log_to_driver=False):
        yield


@pytest.mark.parametrize("name", JOBS)
def test_output_is_identical_on_threads_and_on_ray(
    ray_connection, tmp_path, corpus, tokenizer, data_directory, monkeypatch, name
):
    monkeypatch.setattr("distpack.corpus.files.INPUT_SPLIT_BYTES", 100_000)
    monkeypatch.setattr("distpack.corpus.thread_budget._MIN_STORED_BYTES_PER_THREAD", 100_000)
    text = json.dumps({"inputs": "{corpus}"} | JOBS[name])
    for key, path in {"corpus": corpus, "tokenizer": tokenizer, "data": data_directory}.items():
        text = text.replace(f"{{{key}}}", str(path))
    settings = json.loads(text)
    # Connected to Ray, `auto` must use it.
    for runner, expected_runner in (("local", "local"), ("auto", "ray")):
        result = run_job(output=tmp_path / expected_runner, runner=runner, workers=2, **settings)
        assert f"on the {expected_runner} runner" in result.summary
    assert read_deterministic_files(tmp_path / "ray") == read_deterministic_files(
        tmp_path / "local"
    )


@pytest.mark.parametrize("config_class", [TrainingConfig, PackingConfig, InputConfig, Source])
def test_every_setting_and_choice_has_a_case(config_class):
    sources = [source for case in JOBS.values() for source in case.get("sources", ())]
    cases = sources if config_class is Source else JOBS.values()
    for name, annotation in get_type_hints(config_class).items():
        values = [case[name] for case in cases if name in case]
        assert values, f"no case sets {name}"
        value_type = inspect.type_info(annotation)
        value_type = getattr(value_type, "types", [value_type])[0]
        if (
            isinstance(value_type, inspect.LiteralType)
            and config_class is not Source  # its choices override those of the job
            and name not in SETTINGS_WITH_EQUIVALENT_CHOICES
        ):
            assert set(value_type.values) <= {*values, getattr(config_class(), name)}, name
