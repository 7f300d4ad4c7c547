import io
import itertools
import json
import random
import shutil
from collections import Counter

import pytest
import sentencepiece
from support.jobs import (
    BERT,
    GPT2,
    SMOL,
    T5,
    load_backend_tokenizer,
    read_model,
    reconstruct_documents,
    run_job,
)
from support.texts import generate_documents, generate_edge_case_documents, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from benchmarks.faults import read_deterministic_files
from distpack import DistpackError
from distpack.runtime.local_runner import LocalRunner
from distpack.runtime.runner import ActorLostError
from distpack.stages import count, word_distribution
from distpack.tokenizer.files import load_tokenizer
from distpack.tokenizer.pre_tokenization.patterns import SPLIT_PATTERNS
from distpack.trainers import bpe

MODEL_TYPES = ["bpe", "wordpiece", "wordlevel", "unigram"]


def train_with_tokenizers(output_directory, texts, model, trainer):
    reference_tokenizer = Tokenizer(model)
    backend_tokenizer = load_backend_tokenizer(output_directory)
    reference_tokenizer.normalizer = backend_tokenizer.normalizer
    reference_tokenizer.pre_tokenizer = backend_tokenizer.pre_tokenizer
    reference_tokenizer.train_from_iterator(texts, trainer)
    return reference_tokenizer


@pytest.mark.parametrize("split", SPLIT_PATTERNS)
def test_bpe_equals_tokenizers_for_every_split_pattern(tmp_path, texts, split):
    texts, output_directory = texts + generate_edge_case_documents(400), tmp_path / "out"
    run_job(
        "train",
        write_jsonl(tmp_path / "a.jsonl", texts),
        output_directory,
        vocab_size=3000,
        split=split,
    )
    trainer = trainers.BpeTrainer(
        vocab_size=3000,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    reference_tokenizer = train_with_tokenizers(output_directory, texts, models.BPE(), trainer)
    actual, expected = (
        read_model(output_directory),
        json.loads(reference_tokenizer.to_str())["model"],
    )
    assert (actual["vocab"], actual["merges"]) == (expected["vocab"], expected["merges"])


@pytest.mark.parametrize("model", MODEL_TYPES)
def test_packed_ids_equal_those_of_auto_tokenizer(tmp_path, texts, model):
    texts, output_directory = [*texts, "<0x41> Ω unseen"], tmp_path / "out"
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    run_job("run", source, output_directory, model=model, vocab_size=1000, seq_len=4096)
    auto_tokenizer = AutoTokenizer.from_pretrained(output_directory)
    assert len(auto_tokenizer) == 1000
    suffix_ids = [] if model == "wordpiece" else [auto_tokenizer.eos_token_id]
    assert list(reconstruct_documents(output_directory).values()) == [
        ids + suffix_ids for ids in auto_tokenizer(texts)["input_ids"]
    ]
    if model == "unigram":
        assert auto_tokenizer.decode(auto_tokenizer("<0x41> Ω 🦊")["input_ids"]) == "<0x41> Ω 🦊"


class FaultInjectingRunner(LocalRunner):
    """Reports three CPUs, and raises `ActorLostError` on every fifth call, up to eight times."""

    def __init__(self):
        super().__init__()
        self.call_counter, self.loss_count = itertools.count(1), 0

    def get_cpu_count(self):
        return 3

    def get_result(self, call):
        if self.loss_count < 8 and next(self.call_counter) % 5 == 0:
            self.loss_count += 1
            raise ActorLostError
        return call.result()


@pytest.mark.parametrize("model", MODEL_TYPES)
@pytest.mark.parametrize("max_words", [700, 10**6])
def test_tokenizer_is_invariant_to_spills_worker_count_and_actor_failures(
    tmp_path, corpus, monkeypatch, model, max_words
):
    settings = {"model": model, "vocab_size": 600, "max_words": max_words}
    run_job("train", corpus, tmp_path / "baseline", **settings)
    monkeypatch.setattr(count, "SPILL_WORDS", 300)
    monkeypatch.setattr(word_distribution, "WORDS_PER_WORKER", 100 if max_words == 700 else 10**6)
    monkeypatch.setattr(word_distribution, "UNIGRAM_WORDS_PER_WORKER", 100)
    monkeypatch.setattr("distpack.corpus.files.INPUT_SPLIT_BYTES", 20_000)
    runner = FaultInjectingRunner()
    monkeypatch.setattr("distpack.driver.job.open_runner", lambda _: runner)
    run_job("train", corpus, tmp_path / "distributed", **settings)
    assert runner.loss_count
    assert (
        read_deterministic_files(tmp_path / "distributed")["tokenizer.json"]
        == read_deterministic_files(tmp_path / "baseline")["tokenizer.json"]
    )


@pytest.mark.parametrize("model", ["superbpe", "parity-bpe"])
def test_bpe_variant_restores_the_only_worker_with_its_reducer(
    tmp_path, corpus, monkeypatch, model
):
    sources = [
        {"name": path.stem, "path": path, "weight": 1 + index, "parity_ratio": 1 + index / 9}
        for index, path in enumerate(sorted(corpus.iterdir()))
    ]
    settings = {"model": model, "vocab_size": 500, "sources": sources}
    monkeypatch.setattr("distpack.trainers.bpe._ROUNDS_PER_CALL", 2)
    monkeypatch.setattr("distpack.trainers.parity._MERGES_PER_CALL", 9)
    run_job("train", None, tmp_path / "baseline", **settings)
    runner = FaultInjectingRunner()
    runner.loss_count = 8  # no loss until the last stage starts to merge

    def run_merges_with_faults(*arguments):
        runner.loss_count = 5
        return bpe.run_merges(*arguments)

    module_name = "superbpe" if model == "superbpe" else "parity"
    monkeypatch.setattr(f"distpack.trainers.{module_name}.run_merges", run_merges_with_faults)
    monkeypatch.setattr("distpack.driver.job.open_runner", lambda _: runner)
    run_job("train", None, tmp_path / "out", **settings)
    assert runner.loss_count > 5
    assert read_model(tmp_path / "out") == read_model(tmp_path / "baseline")


def test_max_words_keeps_top_words_and_reports_excluded_fraction(tmp_path, corpus, texts):
    result = run_job("train", corpus, tmp_path, model="wordlevel", vocab_size=9000, max_words=500)
    pre_tokenize = pre_tokenizers.Whitespace().pre_tokenize_str
    counts = Counter(word for text in texts for word, _ in pre_tokenize(text))
    ranked_words = sorted(counts, key=lambda word: (-counts[word], word.encode()))
    assert list(read_model(tmp_path)["vocab"])[2:] == ranked_words[:500]
    word_bytes = [counts[word] * len(word.encode()) for word in ranked_words]
    assert result.manifest.training.sources[0].left_out == pytest.approx(
        sum(word_bytes[500:]) / sum(word_bytes)
    )
    assert "--max-words" in result.summary and "too small" in result.summary


def test_insufficient_cluster_memory_raises_before_merging(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr(LocalRunner, "get_memory_bytes", lambda _: 100_000)
    with pytest.raises(DistpackError, match=r"--max-words \d+"):
        run_job("train", corpus, tmp_path, vocab_size=600)


def test_cached_counts_are_reused_across_vocab_sizes_and_weights(
    tmp_path, corpus, monkeypatch, caplog
):
    other_path = write_jsonl(tmp_path / "other.jsonl", ["zqzq xkxk"] * 3)

    def train_model(name, weight, vocab_size, **settings):
        sources = [
            {"name": "main", "path": corpus, "weight": 1},
            {"name": "other", "path": other_path, "weight": weight},
        ]
        run_job("train", None, tmp_path / name, sources=sources, vocab_size=vocab_size, **settings)
        return read_model(tmp_path / name)

    caplog.set_level("INFO", logger=count.__name__)
    expected = train_model("uncached", 5, 400)
    assert "zqzq" not in train_model("low_weight", 1e-5, 300, cache=tmp_path / "cache")["vocab"]
    assert "Count cache hit" not in caplog.text
    monkeypatch.setattr(count, "InputSplitReader", None)
    assert train_model("high_weight", 5, 400, cache=tmp_path / "cache") == expected
    assert caplog.text.count("reusing 1 commit for 1 of 1 input split.") == 2
    assert "zqzq" in expected["vocab"]
    with pytest.raises(TypeError):  # another split pattern is a cache miss, so it reads the input
        train_model("split", 5, 400, cache=tmp_path / "cache", split="gpt2")


def test_train_sample_is_seeded_and_near_requested_size(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", generate_documents(4000))

    def train_model(name, seed):
        result = run_job(
            "train", source, tmp_path / name, vocab_size=500, train_sample="300kB", seed=seed
        )
        assert 230_000 < result.manifest.training.sources[0].text_bytes < 330_000
        return read_model(tmp_path / name)

    assert train_model("a", 0) == train_model("b", 0) != train_model("c", 1)


@pytest.mark.parametrize("base", [SMOL, BERT, T5, "FacebookAI/roberta-base"])
def test_like_keeps_the_pipeline_and_special_tokens(tmp_path, corpus, texts, base):
    run_job("run", corpus, tmp_path, like=base, vocab_size=1200, seq_len=4096)
    base_tokenizer, new_tokenizer = load_tokenizer(base), load_tokenizer(str(tmp_path))
    for component in ("normalizer", "pre_tokenizer", "decoder"):
        assert new_tokenizer.spec[component] == base_tokenizer.spec[component]
    assert {token["content"] for token in new_tokenizer.spec["added_tokens"]} == {
        token["content"] for token in base_tokenizer.spec["added_tokens"]
    }
    auto_tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert len(auto_tokenizer) == 1200
    suffix_ids = [auto_tokenizer.eos_token_id] * (base == SMOL)
    assert list(reconstruct_documents(tmp_path).values()) == [
        ids + suffix_ids for ids in auto_tokenizer(texts)["input_ids"]
    ]


@pytest.mark.parametrize("base", [GPT2, SMOL])
def test_extend_preserves_base_ids_and_every_new_token_is_reachable(tmp_path, corpus, texts, base):
    base_tokenizer = load_tokenizer(base)
    base_vocab_size = base_tokenizer.backend_tokenizer.get_vocab_size()
    run_job("train", corpus, tmp_path, extend=base, vocab_size=base_vocab_size + 300)
    new_tokenizer, merges = load_backend_tokenizer(tmp_path), base_tokenizer.spec["model"]["merges"]
    assert base_tokenizer.backend_tokenizer.get_vocab().items() < new_tokenizer.get_vocab().items()
    assert read_model(tmp_path)["merges"][: len(merges)] == merges
    for token_id in range(base_vocab_size, base_vocab_size + 300):
        assert [
            token.id for token in new_tokenizer.model.tokenize(new_tokenizer.id_to_token(token_id))
        ] == [token_id]
    assert len(new_tokenizer.encode(texts[0]).ids) < len(
        base_tokenizer.backend_tokenizer.encode(texts[0]).ids
    )


def test_trainer_json_from_tokenizers_is_accepted(tmp_path, corpus):
    trainer = trainers.WordPieceTrainer(vocab_size=500, continuing_subword_prefix="@@")
    (tmp_path / "trainer.json").write_bytes(trainer.__getstate__())
    run_job("train", corpus, tmp_path / "out", trainer=tmp_path / "trainer.json")
    model = read_model(tmp_path / "out")
    assert (model["type"], model["continuing_subword_prefix"]) == ("WordPiece", "@@")
    assert len(model["vocab"]) == 500


def test_special_token_collision_raises(tmp_path, corpus):
    with pytest.raises(DistpackError, match="'END', which training could also produce"):
        run_job("train", corpus, tmp_path, vocab_size=600, special_tokens=["END"])


@pytest.mark.parametrize("model", ["bpe", "unigram"])
@pytest.mark.parametrize("alphabet", ["ACGT", "的一是不了人我在有他", "a"])
def test_unbroken_word_trains_and_encodes(tmp_path, model, alphabet):
    """An algorithm that is quadratic in the word length would take hours."""
    character_count = 1_200_000 // len(alphabet[0].encode())
    text = "".join(random.Random(0).choices(alphabet, k=character_count))
    source, output_directory = write_jsonl(tmp_path / "a.jsonl", [text]), tmp_path / "out"
    trainer = (
        trainers.UnigramTrainer(shrinking_factor=0.1)
        if model == "unigram"
        else trainers.BpeTrainer()
    )
    (tmp_path / "trainer.json").write_bytes(trainer.__getstate__())
    run_job(
        "run",
        source,
        output_directory,
        trainer=tmp_path / "trainer.json",
        vocab_size=400,
        seq_len=1 << 20,
    )
    assert (
        load_backend_tokenizer(output_directory).decode(
            reconstruct_documents(output_directory)[0, 0]
        )
        == text
    )
    shutil.rmtree(output_directory)


def test_unigram_compression_matches_tokenizers_and_sentencepiece(tmp_path):
    training_texts = [" ".join(text.split()) for text in generate_documents(1500, 1)]
    validation_texts = [" ".join(text.split()) for text in generate_documents(300, 2)]
    output_directory = tmp_path / "out"
    run_job(
        "train",
        write_jsonl(tmp_path / "a.jsonl", training_texts),
        output_directory,
        model="unigram",
        vocab_size=1500,
    )
    trainer = trainers.UnigramTrainer(vocab_size=1500 - 256, unk_token="<unk>")
    reference_tokenizer = train_with_tokenizers(
        output_directory, training_texts, models.Unigram(), trainer
    )
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(training_texts),
        model_writer=model_file,
        vocab_size=1500,
        byte_fallback=True,
        split_by_unicode_script=False,
        split_by_number=False,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model_file.getvalue())
    sentencepiece_token_count = sum(map(len, processor.encode(validation_texts)))
    tokenizers_token_count = sum(map(len, reference_tokenizer.encode_batch(validation_texts)))
    actual_token_count = sum(
        map(len, load_backend_tokenizer(output_directory).encode_batch(validation_texts))
    )
    assert actual_token_count <= 1.005 * min(tokenizers_token_count, sentencepiece_token_count)
