"""The report's vocabulary section. Expected values come from `tokenizers`."""

import json
from collections import Counter
from itertools import chain

import pytest
from support.jobs import load_backend_tokenizer, run_job
from support.texts import write_jsonl
from tokenizers import Tokenizer

from distpack.reporting import pages


@pytest.fixture
def train(tmp_path, texts, monkeypatch):
    """Return a function that trains on two sources, and returns the report and the tokenizer."""
    reports, render_report = [], pages.render_report

    def record_report(*arguments):
        reports.append(arguments[-1])
        return render_report(*arguments)

    def train_tokenizer(**settings):
        sources = [
            {"name": name, "path": write_jsonl(tmp_path / f"{name}.jsonl", source_texts)}
            for name, source_texts in select_source_texts(texts).items()
        ]
        run_job("train", None, tmp_path / "out", sources=sources, **settings)
        return reports[0], load_backend_tokenizer(tmp_path / "out")

    monkeypatch.setattr(pages, "render_report", record_report)
    return train_tokenizer


def select_source_texts(texts):
    """Return so little text that all of it is in the evaluation sample."""
    return {"a": [text[:300] for text in texts[:12]], "b": ["<b>&" * 9 + " " * 9 + "\n"] * 3}


def truncate_vocabulary(tokenizer, vocab_size):
    spec = json.loads(tokenizer.to_str())
    model, omitted_count = spec["model"], tokenizer.get_vocab_size() - vocab_size
    if model["type"] == "Unigram":
        pieces = [
            entry for entry in model["vocab"][3:] if len(entry[0]) > 1 and entry[0][:3] != "<0x"
        ]
        omitted = sorted(pieces, key=lambda entry: -entry[1])[len(pieces) - omitted_count :]
        model["vocab"] = [entry for entry in model["vocab"] if entry not in omitted]
    else:
        model["vocab"] = {token: i for token, i in model["vocab"].items() if i < vocab_size}
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if "".join(pair) in model["vocab"]]
    return Tokenizer.from_str(json.dumps(spec))


@pytest.mark.parametrize("model", ["bpe", "wordpiece", "unigram", "extend"])
def test_curve_equals_the_encoding_of_each_smaller_vocabulary(train, texts, tokenizer, model):
    settings = {"extend": tokenizer} if model == "extend" else {"model": model}
    report, trained = train(vocab_size=700 if model == "extend" else 450, **settings)
    assert len(report.vocab_sizes) > 2 and report.vocab_sizes[-1] == trained.get_vocab_size()
    assert model != "extend" or report.vocab_sizes[0] == 600
    for index, vocab_size in enumerate(report.vocab_sizes):
        smaller = truncate_vocabulary(trained, vocab_size)
        for name, source_texts in select_source_texts(texts).items():
            token_count = sum(
                map(len, smaller.encode_batch(source_texts, add_special_tokens=False))
            )
            expected = len("".join(source_texts).encode()) / token_count
            assert report.bytes_per_token[name][index] == pytest.approx(expected)


def test_token_counts_equal_those_of_the_encoded_training_text(train, texts, tmp_path):
    report, trained = train(vocab_size=450, split_pattern=r"\S+|\s+")
    encodings = trained.encode_batch(list(chain(*select_source_texts(texts).values())))
    counts = Counter(token_id for encoding in encodings for token_id in encoding.ids)
    for entry in report.longest_tokens + report.rarest_tokens:
        assert entry.count == counts[entry.id]
    learned_counts = sorted(counts[token_id] for token_id in range(257, 450))
    assert [entry.count for entry in report.rarest_tokens] == learned_counts[:10]
    assert report.unused_token_count == learned_counts.count(0)
    assert (report.longest_tokens[0].text, report.longest_tokens[0].length) == ("<b>&" * 9, 36)
    page = (tmp_path / "out/report.html").read_text()
    assert "<code>" + "&lt;b&gt;&amp;" * 7 + "…</code>" in page and page.count("<circle") > 4


def test_superbpe_counts_equal_those_of_the_encoded_sample(train, texts):
    report, trained = train(vocab_size=450, model="superbpe")
    encodings = trained.encode_batch(list(chain(*select_source_texts(texts).values())))
    counts = Counter(token_id for encoding in encodings for token_id in encoding.ids)
    expected_counts = [counts[entry.id] for entry in report.longest_tokens]
    assert [entry.count for entry in report.longest_tokens] == expected_counts
    assert any(expected_counts)


def test_word_level_report_lists_tokens_without_a_curve(train, tmp_path):
    report, trained = train(vocab_size=40, model="wordlevel")
    assert report.rarest_tokens[0].text == trained.id_to_token(39) and not report.bytes_per_token
    assert "Rarest tokens" in (tmp_path / "out/report.html").read_text()
