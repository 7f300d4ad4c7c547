"""Parity-aware BPE against `tokenizers.trainers.ParityBpeTrainer`."""

import json
import random

import pytest
from support.jobs import load_backend_tokenizer, read_model, run_job
from support.texts import SCRIPTS, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from distpack.errors import DistpackError
from distpack.stages import word_distribution

RATIOS = [1.0, 1.7, 0.9, 1.0]
# Two languages share their letters, and the last one runs out of pairs early.
ALPHABETS = [SCRIPTS[0][:6], SCRIPTS[2][:5], SCRIPTS[1], "xy"]


def generate_lines(alphabet, count, seed):
    rng, max_length = random.Random(seed), 3 if len(alphabet) == 2 else 7
    words = ["".join(rng.choices(alphabet, k=rng.randint(1, max_length))) for _ in range(300)]
    return [" ".join(rng.choices(words, k=rng.randint(1, 12))) for _ in range(count)]


TEXTS = [generate_lines(alphabet, 60 << index, 0) for index, alphabet in enumerate(ALPHABETS)]
PARALLEL_TEXTS = [generate_lines(alphabet + "Ω", 30, 1) for alphabet in ALPHABETS]


def write_sources(directory, uses_ratios):
    sources = []
    for index, (texts, lines) in enumerate(zip(TEXTS, PARALLEL_TEXTS)):
        write_jsonl(directory / f"{index}.jsonl", texts)
        (directory / f"{index}.txt").write_text("\r\n".join(lines) + "\n")
        target = {"parallel_text": directory / f"{index}.txt"}
        target = {"parity_ratio": RATIOS[index]} if uses_ratios else target
        sources.append({"name": f"s{index}", "path": directory / f"{index}.jsonl"} | target)
    return sources


@pytest.mark.parametrize("uses_ratios", [True, False])
@pytest.mark.parametrize(
    ("workers", "parity_options", "bpe_options"),
    [
        (1, {}, {}),
        (2, {"global_merges": 40}, {"max_token_length": 6}),
        (1, {}, {"min_frequency": 9}),
        (2, {"variant": "window", "window_size": 10, "alpha": 1.5}, {}),
        (1, {}, {"continuing_subword_prefix": "##", "end_of_word_suffix": "</w>"}),
        (1, {}, {"limit_alphabet": 20}),
    ],
)
def test_merges_equal_tokenizers(
    tmp_path, monkeypatch, uses_ratios, workers, parity_options, bpe_options
):
    monkeypatch.setattr(word_distribution, "WORDS_PER_WORKER", 100)
    monkeypatch.setattr("distpack.trainers.parity._MERGES_PER_CALL", 50)
    (tmp_path / "trainer.json").write_text(json.dumps({"BpeTrainer": bpe_options}))
    settings = {
        name if name == "global_merges" else f"parity_{name}": value
        for name, value in parity_options.items()
    }
    settings |= {"sources": write_sources(tmp_path, uses_ratios), "workers": workers}
    settings |= {"model": "parity-bpe", "vocab_size": 700, "trainer": tmp_path / "trainer.json"}
    run_job("train", None, tmp_path / "out", **settings)
    actual = read_model(tmp_path / "out")

    reference = Tokenizer(models.BPE())
    reference.pre_tokenizer = load_backend_tokenizer(tmp_path / "out").pre_tokenizer
    is_byte_level = "Ġ" in actual["vocab"]
    trainer = trainers.ParityBpeTrainer(
        num_merges=len(actual["merges"]) + (len(actual["vocab"]) < 700),
        show_progress=False,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if is_byte_level else [],
        **parity_options | bpe_options,
    )
    target = {"ratio": RATIOS} if uses_ratios else {"dev_iterators": PARALLEL_TEXTS}
    trainer.train_from_iterator(reference, TEXTS, **target)
    assert len(actual["merges"]) > 150
    assert actual["merges"] == json.loads(reference.to_str())["model"]["merges"]


def test_parallel_text_is_fingerprinted_but_its_path_is_not_recorded(tmp_path):
    settings = {"model": "parity-bpe", "vocab_size": 300, "sources": write_sources(tmp_path, False)}
    run_job("train", None, tmp_path / "out", **settings)
    assert str(tmp_path) not in (tmp_path / "out/manifest.json").read_text()
    (tmp_path / "0.txt").write_text("other text\n" * 30)
    with pytest.raises(DistpackError, match="--overwrite"):
        run_job("train", None, tmp_path / "out", **settings)


def test_extend_reuses_the_counts_of_bpe_and_limits_each_source(tmp_path):
    settings = {"sources": write_sources(tmp_path, True), "cache": tmp_path / "cache"}
    run_job("train", None, tmp_path / "base", model="bpe", vocab_size=280, **settings)
    cached_paths = set(tmp_path.glob("cache/counts-1/*/*"))
    settings |= {"model": "parity-bpe", "extend": tmp_path / "base", "max_words": 100}
    result = run_job("train", None, tmp_path / "out", vocab_size=400, **settings)
    assert cached_paths and set(tmp_path.glob("cache/counts-1/*/*")) == cached_paths
    base, actual = read_model(tmp_path / "base"), read_model(tmp_path / "out")
    assert actual["merges"][:23] == base["merges"] and len(actual["vocab"]) == 400
    is_limited = [source.left_out > 0 for source in result.manifest.training.sources]
    assert is_limited == [True, True, True, False]


@pytest.mark.parametrize(
    ("source_changes", "settings", "message"),
    [
        ({"parallel_text": None}, {}, "source 's1' has parallel_text=None and parity_ratio=None"),
        ({"parity_ratio": 2}, {}, "either parallel_text for every source"),
        ({"parallel_text": "1.jsonl"}, {}, "is not a text file"),
        ({"parallel_text": "missing.txt"}, {}, "missing.txt"),
        ({"parallel_text": "latin1.txt"}, {}, "not valid UTF-8 at line 2"),
        ({"parallel_text": "short.txt"}, {}, "'s1' has 2 non-blank lines, but .*'s0' has 30"),
        ({}, {"parity_alpha": 3}, "requires --parity-variant window"),
        ({}, {"model": None}, "only --model parity-bpe reads"),
    ],
)
def test_invalid_settings_are_refused(tmp_path, monkeypatch, source_changes, settings, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin1.txt").write_bytes(b"a\n\xe9\n")
    (tmp_path / "short.txt").write_text("a\n \nb\n\n")
    sources = write_sources(tmp_path, False)
    sources[1] |= source_changes
    settings = {"model": "parity-bpe", "vocab_size": 300, "sources": sources} | settings
    with pytest.raises(DistpackError, match=message):
        run_job("train", None, tmp_path / "out", **settings)
