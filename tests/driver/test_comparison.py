"""`distpack compare`. Expected values come from `tokenizers`."""

import json
from itertools import product

import pytest
from support.jobs import BERT, GPT2, SMOL
from support.texts import generate_documents, write_jsonl
from tokenizers import Tokenizer

import distpack
from distpack.cli import main

SOURCE_TEXTS = {
    "prose": ["The tide came in at 6:45.", "it's a plain sentence", "the end <|endoftext|>"],
    "scripts": [*generate_documents(5), "a\x04b ☃"],
    "code": ["def f(x):\n    return x  # ok"],
}


def measure_texts(tokenizer, texts):
    encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
    ids = [token_id for encoding in encodings for token_id in encoding.ids]
    decoded = [tokenizer.decode(encoding.ids, skip_special_tokens=False) for encoding in encodings]
    return {
        "tokens": len(ids),
        "bytes_per_token": len("".join(texts).encode()) / len(ids),
        "tokens_per_word": len(ids) / len(" ".join(texts).split()),
        "unknown_rate": ids.count(tokenizer.token_to_id("[UNK]")) / len(ids),
        "round_trip": sum(map(str.__eq__, decoded, texts)) / len(texts),
        "vocabulary_used": len(set(ids)) / tokenizer.get_vocab_size(),
    }


def test_measurements_equal_those_of_tokenizers(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", t).name for name, t in SOURCE_TEXTS.items()]
    options = ["--tokenizers", GPT2, SMOL, BERT, "--json", "out/a.json"]
    assert main(["compare", *paths, *options]) == 0
    results, stdout = json.loads((tmp_path / "out/a.json").read_bytes()), capsys.readouterr().out
    assert [sample["documents"] for sample in results["samples"]] == [3, 6, 1]
    for name in (GPT2, SMOL, BERT):
        tokenizer, result = Tokenizer.from_pretrained(name), results["tokenizers"][name]
        tokenizer.encode_special_tokens = True
        expected = [measure_texts(tokenizer, texts) for texts in SOURCE_TEXTS.values()]
        costs = [1 / metrics["bytes_per_token"] for metrics in expected]
        differences = sum(abs(left - right) for left, right in product(costs, costs))
        assert result["gini"] == pytest.approx(differences / (2 * len(costs) * sum(costs)))
        expected.append(measure_texts(tokenizer, sum(SOURCE_TEXTS.values(), [])))
        actual = [*(result["sources"][path] for path in paths), result["total"]]
        assert [metrics.pop("dropped_characters") for metrics in actual] == [0, name == SMOL] * 2
        assert actual == list(map(pytest.approx, expected))
        assert f"{expected[0]['bytes_per_token']:.2f}" in stdout
    assert results["tokenizers"][BERT]["total"]["unknown_rate"] > 0
    assert f"{SMOL} has no token for 1 character" in stdout


def test_job_file_gives_the_sources_and_their_fields(tmp_path, tokenizer, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"body": "one two", "title": "three"}, {"body": 1}])
    sources = [{"name": "a", "path": str(path)}, {"name": "b", "path": str(path)}]
    sources[1]["text_field"] = "title"
    job = {"sources": sources, "text_field": "body", "skip_bad": True, "vocab_size": 9}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    result = distpack.compare(config=tmp_path / "job.yaml", tokenizers=tokenizer, quiet=True)
    assert [(sample.name, sample.words) for sample in result.samples] == [("a", 2), ("b", 1)]
    assert result.to_dict()["tokenizers"][str(tokenizer)]["vocab_size"] == 600
    assert not capsys.readouterr().out
    assert [sample.rejected for sample in result.samples] == [1, 1]
    distpack.compare(config=tmp_path / "job.yaml", tokenizers=tokenizer)
    assert "Skipped 1 invalid record of source a." in capsys.readouterr().out


@pytest.mark.parametrize("basis", ["parallel_text", "parity_ratio"])
def test_gini_compares_equal_content(tmp_path, tokenizer, capsys, basis):
    reference = Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    sources, costs = [], []
    for ratio, text in enumerate(["the tide", "прилив"], 1):
        path = write_jsonl(tmp_path / f"{ratio}.jsonl", ["one two"])
        (tmp_path / f"{ratio}.txt").write_text(f"{text}\n" * 2)
        value = ratio if basis == "parity_ratio" else tmp_path / f"{ratio}.txt"
        sources.append({"name": text, "path": path, basis: value})
        costs.append(ratio if basis == "parity_ratio" else len(reference.encode(text)))
    result = distpack.compare(None, tokenizer, sources=sources)
    expected = abs(costs[0] - costs[1]) / (2 * sum(costs))
    assert result.tokenizers[str(tokenizer)].gini == pytest.approx(expected) and expected > 0
    assert result.gini_basis == basis and basis in capsys.readouterr().out


def test_input_after_the_tokenizers_is_explained(capsys):
    assert main(["compare", "--tokenizers", GPT2, "a.jsonl"]) == 1
    assert "before --tokenizers" in capsys.readouterr().err


def test_sample_is_seeded_and_spans_the_source(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("distpack.driver.comparison_sample._MIN_INPUT_SPLIT_BYTES", 4000)
    # Only the second half has words, and the number of them varies.
    texts = [" " * 100] * 2000 + [("a " * (index % 51)).ljust(100) for index in range(2000)]
    settings = {"tokenizers": [tokenizer], "sample_bytes": "32kB", "quiet": True}
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    results = [distpack.compare(path, seed=seed, **settings) for seed in (0, 0, 1)]
    assert results[0] == results[1] != results[2]
    assert results[0].samples[0].text_bytes == pytest.approx(32_000, rel=0.01)
    assert results[0].samples[0].words == pytest.approx(32_000 / 8, rel=0.2)
    assert results[0].tokenizers[str(tokenizer)].gini is None


def test_names_are_escaped_and_text_without_tokens_has_no_ratios(tmp_path, capsys):
    path = write_jsonl(tmp_path / "<b>{{ 7*7 }}\x1b.jsonl", [" "])
    result = distpack.compare(path, BERT, report=tmp_path / "a.html")
    metrics = result.tokenizers[BERT].total
    assert (metrics.tokens, metrics.bytes_per_token, metrics.tokens_per_word) == (0, None, None)
    assert "<b>{{ 7*7 }}\\x1b.jsonl: 1 document, 1 byte" in capsys.readouterr().out
    page = (tmp_path / "a.html").read_text()
    assert "&lt;b&gt;{{ 7*7 }}\\x1b.jsonl" in page and "<b>" not in page


@pytest.mark.parametrize(
    ("records", "settings", "expected_message"),
    [
        (["a"], {"tokenizers": []}, "Name the tokenizers"),
        (["a"], {"sample_byte": 1}, "Did you mean 'sample_bytes'"),
        (["a"], {"dedup": "exact"}, "has no setting 'dedup'"),
        (["a"], {"filter": "text == 'b'"}, "no valid, non-empty text"),
        (["a"], {"json": "a.jsonl"}, "--json a.jsonl is an input file"),
        (["a"], {"report": "."}, "is a directory"),
        (["a"], {"json": "b", "report": "b"}, "also the file of --json"),
        (["a", {"text": 1}], {}, "a.jsonl.*2"),
        ([""], {}, "no valid, non-empty text"),
    ],
)
def test_invalid_input_is_refused(
    tmp_path, tokenizer, monkeypatch, records, settings, expected_message
):
    monkeypatch.chdir(tmp_path)
    path = write_jsonl(tmp_path / "a.jsonl", records)
    with pytest.raises(distpack.DistpackError, match=expected_message):
        distpack.compare(path, **{"tokenizers": tokenizer, **settings})
