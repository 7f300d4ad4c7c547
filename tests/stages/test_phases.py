"""`--after` and `--validation N`. Expected values come from a job that packs every document."""

import json
import os
import shutil
from collections import Counter

import numpy as np
import pytest
from support.jobs import ROOT, SMOL, load_backend_tokenizer, read_sequences, run_job
from support.texts import write_jsonl
from tokenizers import processors

import distpack
from distpack.stages.pack import partitions


@pytest.fixture
def pack(tmp_path, tokenizer, texts, monkeypatch):
    """Return a function that packs `web`, two files of 30 documents each, into a named output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distpack.corpus.files.INPUT_SPLIT_BYTES", 8000)
    monkeypatch.setattr(partitions, "GROUP_TOKENS", 5000)
    os.mkdir("web")
    for index in range(2):
        records = [{"text": texts[n], "id": n} for n in range(30 * index, 30 * index + 30)]
        write_jsonl(tmp_path / f"web/{index}.jsonl", records)

    def pack_phase(name, **settings):
        defaults = {"tokenizer": tokenizer, "seq_len": 64, "cache": "cache"}
        inputs = None if "sources" in settings else "web"
        result = run_job("pack", inputs, name, **defaults | settings)
        assert distpack.verify(name) == []
        return result

    return pack_phase


def count_tokens(*outputs, split="train"):
    """Count the copies of each (file, record, offset, token id)."""
    return Counter(
        (item["file"], item["record"], item["offset"] + index, token_id)
        for output in outputs
        for item in read_sequences(output, split)
        for index, token_id in enumerate(
            item["input_ids"][: item["lengths"] - item.get("padding", 0)]
        )
    )


def list_records(output, split="train"):
    return {(item["file"], item["record"]) for item in read_sequences(output, split)}


@pytest.mark.parametrize("fim_rate", [0, 0.5])
def test_cut_documents_resume_between_cls_and_sep(pack, tmp_path, tokenizer, texts, fim_rate):
    backend_tokenizer = load_backend_tokenizer(tokenizer)
    backend_tokenizer.add_special_tokens(["[CLS]", "[SEP]", "<PRE>", "<SUF>", "<MID>"])
    cls, sep = ((token, backend_tokenizer.token_to_id(token)) for token in ("[CLS]", "[SEP]"))
    backend_tokenizer.post_processor = processors.BertProcessing(sep, cls)
    backend_tokenizer.save("cls.json")
    path = write_jsonl(tmp_path / "long.jsonl", [" ".join(texts[n:60:6]) for n in range(6)])
    settings = {"tokenizer": "cls.json", "sources": [{"name": "long", "path": path}]}

    def list_body_tokens(*names):
        items = [item for name in names for item in read_sequences(tmp_path / name)]
        assert {(item["input_ids"][0], item["input_ids"][-1]) for item in items} == {
            (cls[1], sep[1])
        }
        return sorted(
            (item["record"], item["offset"] + index, token_id)
            for item in items
            for index, token_id in enumerate(item["input_ids"][1:-1])
        )

    pack("all", **settings, fim_rate=fim_rate)
    names = []
    for name, budget, seq_len in zip("abcde", (700, 300, 9000, 500, None), (64, 90, 70, 200, 80)):
        phase = {"after": names[-1:], "token_budget": budget, "seq_len": seq_len}
        result = pack(name, **settings, **phase, fim_rate=fim_rate)
        names.append(name)
    assert result.ledger.resumed_documents
    assert list_body_tokens(*names) == list_body_tokens("all")


def test_chain_uses_every_token_once_in_each_epoch(pack, tmp_path):
    pack("all", validation=0.1)
    expected = count_tokens(tmp_path / "all")
    outputs = [tmp_path / name for name in "abcd"]
    pack("a", validation=0.1, token_budget=3000, sequence_multiple=4)
    pack("b", after="a", token_budget=2500, seq_len=100, seed=5, format="parquet")
    assert not list_records(outputs[0]) & list_records(outputs[1])
    moved = shutil.move("a", tmp_path / "moved")  # `b` does not depend on it
    result = pack("c", after="b", strategy="concat", tokenizer=None)
    shutil.move(moved, "a")
    assert result.ledger.resumed_documents
    assert count_tokens(*outputs[:3]) == expected
    assert "1.00 epochs over all phases" in result.summary
    result = pack("d", after=["c", "a", "b"], token_budget=expected.total() * 3 // 2)
    counts = count_tokens(*outputs)
    assert counts.keys() == expected.keys() and set(counts.values()) == {2, 3}
    assert result.manifest.sources[0].epochs == pytest.approx(2.5, abs=0.001)
    for output in outputs:
        assert list_records(output, "validation") == list_records(tmp_path / "all", "validation")
    with pytest.raises(distpack.DistpackError, match=r"4\.5 times, including the earlier phases"):
        pack("e", after="d", token_budget=expected.total() * 2)


def test_one_long_document_continues_at_its_token(pack, tmp_path, texts):
    (tmp_path / "book.txt").write_text(text := " ".join(texts[:10]).replace("\r", ""))
    settings = {"sources": [{"name": "book", "path": "book.txt"}], "format": "bin"}
    pack("a", token_budget=300, **settings)
    pack("b", token_budget=200, after="a", **settings)
    pack("c", after="b", **settings)
    paths = [next(tmp_path.glob(f"{name}/data/*.bin")) for name in "abc"]
    parts = [np.fromfile(path, "<u2", offset=1024).tolist() for path in paths]
    ids = [*load_backend_tokenizer(tmp_path / "a").encode(text).ids, 0]
    assert parts == [ids[:300], ids[300:500], ids[500:]]


def test_dry_run_estimates_the_remaining_tokens(pack):
    pack("a", token_budget=3000)
    summary = run_job("pack", "web", "b", after="a", seq_len=64, dry_run=True).summary
    assert f"write: about {pack('b', after='a').ledger.packed_tokens:,}." in summary


def test_independent_outputs_are_both_skipped(pack, tmp_path):
    pack("a", filter="id < 20")
    pack("b", filter="id >= 50", overflow="truncate")
    result = pack("c", after=["a", "b"])
    assert list_records(tmp_path / "c") == {divmod(n, 30) for n in range(20, 50)}
    assert result.ledger.earlier_documents == 30


def test_documents_that_were_too_long_come_first(pack, tmp_path):
    pack("a", overflow="drop", seq_len=256)
    pack("b", after="a", seq_len=4096)
    first, second = list_records(tmp_path / "a"), list_records(tmp_path / "b")
    assert not first & second and len(first | second) == 60


def test_sources_can_be_renamed_moved_omitted_and_added(pack, tmp_path):
    write_jsonl(tmp_path / "new.jsonl", ["new text"])
    first, second = ({"name": f"s{i}", "path": f"web/{i}.jsonl"} for i in range(2))
    pack("a", sources=[first | {"epochs": 0.5}, second | {"epochs": 0.5}])
    new = {"name": "new", "path": "new.jsonl"}
    result = pack("b", after="a", sources=[first | {"weight": 0}, second, new])
    assert "Source 'new' starts at its beginning" in result.summary
    shutil.copyfile("web/0.jsonl", "copy.jsonl")
    pack("c", after="b", sources=[{"name": "renamed", "path": "copy.jsonl"}])
    used = {(0, record) for file, record in list_records(tmp_path / "a") if file == 0}
    assert list_records(tmp_path / "c") == {(0, record) for record in range(30)} - used


def test_chats_continue_in_whole_records(tmp_path):
    settings = {"tokenizer": SMOL, "seq_len": 256, "task": "chat"}
    chats = ROOT / "jobs/sample/chats.jsonl"
    run_job("pack", chats, tmp_path / "a", token_budget=300, **settings)
    run_job("pack", chats, tmp_path / "b", after=tmp_path / "a", **settings)
    assert sorted([*list_records(tmp_path / "a"), *list_records(tmp_path / "b")]) == [
        (0, record) for record in range(12)
    ]


def test_output_of_the_first_release_is_continued(tmp_path):
    fixtures = ROOT / "tests/compatibility/format-1-jobs"
    sources = [{"name": "code", "path": fixtures / "inputs/code.jsonl", "text_field": "body"}]
    earlier = fixtures / "outputs/mix"
    run_job("pack", None, tmp_path, sources=sources, after=earlier, seq_len=64)
    counts = Counter(item["record"] for item in read_sequences(earlier) if item["source"] == 1)
    assert set(counts.values()) == {2, 3}
    assert list_records(tmp_path) == {(0, record) for record, n in counts.items() if n == 2}


def modify_middle(path):
    data = path.read_bytes()
    index = data.index(b'"id": 15')
    path.write_bytes(data[:index] + b'"id": 99' + data[index + 8 :])


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (modify_middle, {}, "0.jsonl has been modified"),
        (modify_middle, {"sources": [{"name": "renamed", "path": "web"}]}, "has been modified"),
        (os.remove, {}, "0.jsonl is missing"),
        (lambda path: write_jsonl(path.with_stem("2"), ["x"]), {}, "2.jsonl is new"),
        (lambda _: os.remove("a/run.json"), {}, "lacks its run.json"),
        (None, {"text_field": "id", "skip_bad": True}, "another text_field"),
        (None, {"tokenizer": SMOL}, "another tokenizer"),
        (None, {"validation": 0.2}, "Omit --validation"),
        (None, {"validation": 1.5}, "whole number of tokens"),
        (None, {"format": "megatron"}, "Omit --after"),
        (None, {"after": "b"}, "this job's output"),
        (None, {"after": "web"}, "not a finished output"),
    ],
)
def test_invalid_continuations_write_nothing(pack, tmp_path, change, settings, message):
    pack("a", token_budget=500)
    if change:
        change(tmp_path / "web/0.jsonl")
    with pytest.raises(distpack.DistpackError, match=message):
        pack("b", **{"after": "a"} | settings)
    assert not (tmp_path / "b").exists()


def test_validation_token_count_is_per_source_and_never_trained(pack, tmp_path, texts):
    def read_documents(name, split):
        documents = {}
        for item in read_sequences(tmp_path / name, split):
            documents.setdefault((item["source"], item["record"]), []).extend(item["input_ids"])
        return [(source, tuple(ids)) for (source, _), ids in documents.items()]

    sources = [{"name": f"s{i}", "path": f"web/{i}.jsonl"} for i in range(2)]
    pack("a", sources=sources, validation="1k")
    held_out = read_documents("a", "validation")
    for source_index in range(2):
        lengths = [len(ids) for source, ids in held_out if source == source_index]
        assert sum(lengths) - max(lengths) < 1000 <= sum(lengths)
    write_jsonl(tmp_path / "new.jsonl", texts[:90])  # two thirds are copies
    pack("b", sources=[*sources, {"name": "new", "path": "new.jsonl"}], after="a", seed=1)
    later_held_out = read_documents("b", "validation")
    assert [item for item in later_held_out if item[0] < 2] == held_out
    assert {ids for _, ids in later_held_out} > {ids for _, ids in held_out}
    trained = {ids for name in "ab" for _, ids in read_documents(name, "train")}
    assert not trained & {ids for _, ids in later_held_out}
    assert json.loads((tmp_path / "b/manifest.json").read_text())["settings"]["validation"] == 1000
    with pytest.raises(distpack.DistpackError, match="of source 's0' to train on"):
        pack("c", sources=sources, validation="1M")


def test_output_tokenizer_keeps_its_cls_token_with_bos(pack, tmp_path, tokenizer):
    backend_tokenizer = load_backend_tokenizer(tokenizer)
    backend_tokenizer.add_special_tokens(["[CLS]", "[SEP]"])
    cls, sep = ((token, backend_tokenizer.token_to_id(token)) for token in ("[CLS]", "[SEP]"))
    backend_tokenizer.post_processor = processors.BertProcessing(sep, cls)
    backend_tokenizer.save("cls.json")
    pack("a", tokenizer="cls.json", bos="b")
    pack("b", tokenizer=None, bos="b", after="a")
    assert count_tokens(tmp_path / "b") == count_tokens(tmp_path / "a")
