"""Tests how a job reports, rejects or allows a record whose characters the tokenizer lacks."""

import json

import pytest
from support.jobs import SMOL, load_backend_tokenizer, reconstruct_documents, run_job
from support.texts import write_jsonl

from distpack import DistpackError
from distpack.driver import validation
from distpack.stages import encode
from distpack.tokenizer import encoder, limits

# SmolLM2's vocabulary has no token for the byte 0x04.
TEXTS = ["first", "a\x04b a\x04b", "third", "\x04"]
PACK = {"tokenizer": SMOL, "seq_len": 64}


@pytest.fixture(params=["text", "chat"])
def settings(request, tmp_path):
    chats = [
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "ok"}]}
        for text in TEXTS
    ]
    inputs = write_jsonl(tmp_path / "a.jsonl", TEXTS if request.param == "text" else chats)
    return {"inputs": inputs, "output": tmp_path / "out", "task": request.param, **PACK}


def read_ledger(settings):
    return json.loads((settings["output"] / "manifest.json").read_text())["ledger"]


def test_error_names_the_file_the_record_and_the_character(settings):
    with pytest.raises(DistpackError, match=r"a\.jsonl, line 2: .*U\+0004.*--allow-dropped char"):
        run_job("pack", **settings)


def test_allowed_characters_are_counted_in_the_ledger(settings):
    result = run_job("pack", allow_dropped=["characters"], **settings)
    assert read_ledger(settings)["dropped_characters"] == 3
    assert "dropped characters" in result.summary.lower()


def test_skip_bad_rejects_only_the_affected_records(settings):
    run_job("pack", skip_bad=True, **settings)
    assert list(reconstruct_documents(settings["output"])) == [(0, 0), (0, 2)]
    assert read_ledger(settings)["rejected_records"] == 2
    assert "dropped_characters" not in read_ledger(settings)


def test_unchecked_output_and_cache_are_not_reused(tmp_path, monkeypatch):
    inputs = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    settings = {**PACK, "cache": tmp_path / "cache"}
    with monkeypatch.context() as older_version:
        older_version.setattr(encoder, "can_drop_characters", lambda spec: False)
        older_version.setattr(encoder, "_shared_models", {})  # it was another process
        for module in (encode, validation):
            older_version.setattr(module, "get_check_key", lambda tokenizer: ())
        run_job("pack", inputs, tmp_path / "out", **settings)
    with pytest.raises(DistpackError, match="U\\+0004"):
        run_job("pack", inputs, tmp_path / "out", overwrite=True, **settings)


def test_word_over_the_limit_is_located(tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr(limits, "MAX_WORD_BYTES", 100)
    inputs = write_jsonl(tmp_path / "a.jsonl", ["a", "b", "c" * 101])
    with pytest.raises(DistpackError, match=r"a\.jsonl, line 3: .*101 consecutive bytes"):
        run_job("pack", inputs, tmp_path / "out", tokenizer=tokenizer, seq_len=64)


def test_eos_option_selects_one_of_the_special_tokens(tmp_path, corpus):
    settings = {"special_tokens": ["<|a|>", "<|b|>"], "eos": "<|b|>", "vocab_size": 300}
    run_job("run", corpus / "0.jsonl", tmp_path, seq_len=64, **settings)
    assert load_backend_tokenizer(tmp_path).token_to_id("<|endoftext|>") is None


def test_training_names_the_record_that_exceeds_a_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FALLBACK_TEXT_BYTES", 1000)
    path = write_jsonl(tmp_path / "a.jsonl", ["first", "a" + "\u0301" * 600, "third"])
    with pytest.raises(DistpackError, match=r"a\.jsonl, record 2: the text has 1,201 bytes"):
        run_job("train", path, tmp_path / "out", model="wordpiece", vocab_size=50)
