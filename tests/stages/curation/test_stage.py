"""Jobs that remove records, compared with a brute-force reference."""

import json
import random
import shutil
from collections import Counter

import pyarrow as pa
import pytest
import yaml
from pyarrow import parquet
from support.curation import list_expected_removals, read_removals, write_curation_job
from support.jobs import SMOL, load_backend_tokenizer, read_model, reconstruct_documents, run_job
from support.texts import write_jsonl

import distpack
from benchmarks.faults import FaultyJob, read_deterministic_files
from distpack.errors import DistpackError
from distpack.stages import encode
from distpack.stages.curation import duplicates, scan

QUESTION = "How many apples does Ada have left after lunch"


def join_numbers(start, end):
    return " ".join(map(str, range(start, end)))


@pytest.fixture
def pack(tokenizer, tmp_path):
    def run_pack(inputs=None, name="out", **settings):
        settings = {"tokenizer": tokenizer, "seq_len": 2048, "strategy": "best-fit", **settings}
        return run_job("pack", inputs, tmp_path / name, **settings)

    return run_pack


@pytest.fixture
def small_partitions(monkeypatch):
    monkeypatch.setattr("distpack.corpus.files.INPUT_SPLIT_BYTES", 20_000)
    monkeypatch.setattr("distpack.stages.curation.scan._FILE_BYTES", 1)
    monkeypatch.setattr("distpack.stages.curation.record_ids.ID_RANGE_BITS", 5)
    monkeypatch.setattr("distpack.stages.curation.shuffle.PARTITION_BYTES", 1 << 14)
    monkeypatch.setattr("distpack.stages.curation.shuffle.FAN_OUT_BITS", 2)


def record_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args[0]) or function(*args))
    return calls


@pytest.mark.parametrize(("dedup", "seed"), [("near", 0), ("exact", 1)])
def test_results_equal_brute_force(pack, tmp_path, request, dedup, seed):
    settings, records, references = write_curation_job(tmp_path, seed)
    expected = list_expected_removals(records, references, 0.75 if dedup == "near" else None)
    settings["dedup"] = dedup
    pack(name="large", **settings)
    request.getfixturevalue("small_partitions")
    result, output = pack(**settings), tmp_path / "out"
    assert read_removals(output) == read_removals(tmp_path / "large") == expected
    backend_tokenizer = load_backend_tokenizer(output)
    texts = [backend_tokenizer.decode(ids[:-1]) for ids in reconstruct_documents(output).values()]
    assert texts == [r["text"] for key, r in records.items() if key not in expected and r["text"]]
    counts, ledger = Counter(cause for cause, _ in expected.values()), result.ledger
    assert len(counts) == (4 if dedup == "near" else 3) and distpack.verify(output) == []
    assert (ledger.filtered_records, ledger.contaminated_documents, ledger.duplicate_documents) == (
        counts["filtered"],
        counts["contaminated"],
        counts["exact_duplicate"] + counts["near_duplicate"],
    )

    report = result.manifest.curation
    assert {(item.source, item.kept_source): item.documents for item in report.overlaps} == Counter(
        (key[0], kept[0]) for key, (cause, kept) in expected.items() if cause.endswith("duplicate")
    )
    assert sum(source.kept for source in report.sources) == len(texts)
    (reference,) = report.references
    assert (reference.hits, reference.records, reference.too_short) == (
        counts["contaminated"],
        5,
        1,
    )
    assert sum(match.documents for match in report.frequent_matches) == counts["contaminated"]
    html = (output / "report.html").read_text()
    for match in report.frequent_matches:
        assert match.text in references[match.file, match.record] and match.text in html
        assert len(match.text.split()) in (8, 12, 13)
    for excerpt in (item for pair in report.examples for item in (pair.kept, pair.removed)):
        text = records[excerpt.source, excerpt.file, excerpt.record]["text"]
        assert excerpt.text.strip("…") in text and excerpt.text in html
    assert report.examples and str(tmp_path) not in (output / "manifest.json").read_text()


def test_results_on_ray_with_killed_workers_equal_brute_force(cluster, tmp_path):
    settings, records, references = write_curation_job(tmp_path, 3)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(settings | {"vocab_size": 300}))
    arguments = ["train", "--config", tmp_path / "job.yaml"]
    job = FaultyJob(cluster, arguments, tmp_path / "out", random.Random(0))
    job.run_with_faults({"scan": "worker", "dedup": "worker"})
    assert job.injected_faults
    assert read_removals(tmp_path / "out") == list_expected_removals(records, references)


def test_tokenizer_and_sample_use_only_kept_documents(tmp_path, texts):
    kept_texts = list(dict.fromkeys(filter(None, texts[:100])))
    write_jsonl(tmp_path / "kept.jsonl", kept_texts)
    write_jsonl(tmp_path / "all.jsonl", kept_texts + kept_texts[:3] * 500)
    settings = {"vocab_size": 400, "cache": tmp_path / "cache"}
    for name, file, dedup in (
        ("kept", "kept", None),
        ("all", "all", None),
        ("out", "all", "exact"),
    ):
        run_job("train", tmp_path / f"{file}.jsonl", tmp_path / name, dedup=dedup, **settings)
    models = [read_model(tmp_path / name) for name in ("out", "kept", "all")]
    assert models[0] == models[1] != models[2]
    settings |= {"dedup": "exact", "train_sample": (tmp_path / "kept.jsonl").stat().st_size // 2}
    result = run_job("train", tmp_path / "all.jsonl", tmp_path / "sample", **settings)
    assert 0.3 < result.manifest.training.sources[0].documents / len(kept_texts) < 0.7


def test_cache_is_reused_exactly_where_the_removals_are_equal(pack, tmp_path, monkeypatch):
    for name, texts in {"a": ["one", "two", "two"], "b": ["three"], "c": ["four", "one"]}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", texts)
    scans, encodes = (
        record_calls(monkeypatch, item, "InputSplitReader") for item in (scan, encode)
    )

    def run_sources(names):
        sources = [{"name": name, "path": tmp_path / f"{name}.jsonl"} for name in names]
        del scans[:], encodes[:]
        pack(name=names, sources=sources, dedup="near", cache=tmp_path / "cache")
        scanned, encoded = (
            "".join(sorted(item.file_ranges[0].file.name[0] for item in input_splits))
            for input_splits in (scans, encodes)
        )
        return scanned, encoded, len(reconstruct_documents(tmp_path / names))

    assert run_sources("ab") == ("ab", "ab", 3)
    assert run_sources("abc") == ("c", "c", 4)
    assert run_sources("cba") == ("", "ac", 4)


def test_job_resumes_and_rebuilds_corrupt_files(pack, tmp_path, monkeypatch):
    settings = write_curation_job(tmp_path, 2)[0] | {"cache": tmp_path / "cache"}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(duplicates, "contract_edges", lambda *_: 1 / 0)
        pack(**settings)
    band_calls = record_calls(monkeypatch, duplicates, "compute_band_keys")
    pack(**settings)
    assert not band_calls
    for suffix in ("removals", "decisions", "sketches"):
        path = next((tmp_path / "cache").rglob(f"*.{suffix}"))
        path.write_bytes(bytes(path.stat().st_size))
    pack(name="rebuilt", **settings)
    assert read_deterministic_files(tmp_path / "rebuilt") == read_deterministic_files(
        tmp_path / "out"
    )


def test_many_near_copies_leave_one(pack, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [f"{join_numbers(0, 50)} at {n}" for n in range(3000)])
    assert pack(tmp_path / "in.jsonl", dedup="near").ledger.documents == 1


def test_chats_are_compared_by_content(pack, tmp_path):
    def build_chat(question, answer, system=None):
        turns = {
            "system": system or join_numbers(1000, 1300),
            "user": question,
            "assistant": answer,
        }
        return [{"role": role, "content": text} for role, text in turns.items()]

    roles = {"system": "system", "user": "human", "assistant": "gpt"}
    chat = build_chat("Count.", join_numbers(0, 60))
    records = [
        {"messages": chat, "id": 1},
        {"conversations": [{"from": roles[m["role"]], "value": m["content"]} for m in chat]},
        {"messages": build_chat("Count.", join_numbers(0, 61))},
        {"messages": build_chat("Count.", join_numbers(100, 133))},  # shares the system prompt
        {"messages": build_chat("Answer.", "Three.", system=f"{QUESTION}?")},
    ]
    write_jsonl(tmp_path / "in.jsonl", records)
    (tmp_path / "eval.txt").write_text(f"Short.\n{QUESTION}\n")
    settings = {"dedup": "near", "decontaminate": tmp_path / "eval.txt", "tokenizer": SMOL}
    assert pack(tmp_path / "in.jsonl", task="chat", **settings).ledger.documents == 2
    assert {key[2]: value[0] for key, value in read_removals(tmp_path / "out").items()} == {
        1: "exact_duplicate",
        2: "near_duplicate",
        4: "contaminated",
    }
    pairs = [{"prompt": "Pick.", "chosen": a, "rejected": b} for a, b in ("ab", "ba", "ab", "ac")]
    write_jsonl(tmp_path / "pairs.jsonl", pairs)
    pack(tmp_path / "pairs.jsonl", "pairs", task="preference", dedup="exact", tokenizer=SMOL)
    assert [key[2] for key in read_removals(tmp_path / "pairs")] == [2]


def test_tokenized_records_are_compared_by_ids_and_decoded(pack, tmp_path, tokenizer):
    ids = load_backend_tokenizer(tokenizer).encode(QUESTION).ids
    records = [{"input_ids": [5, 6]}] * 2 + [{"input_ids": [5, 6], "labels": [-100, 6]}]
    write_jsonl(tmp_path / "in.jsonl", [*records, {"input_ids": ids}])
    write_jsonl(tmp_path / "eval.jsonl", [QUESTION])
    pack(tmp_path / "in.jsonl", dedup="exact", decontaminate=tmp_path / "eval.jsonl")
    assert [key[2] for key in read_removals(tmp_path / "out")] == [1, 3]


def test_references_of_every_format_and_split_are_read(pack, tmp_path):
    texts = [join_numbers(start, start + 9) for start in range(0, 60, 10)]
    (directory := tmp_path / "eval").mkdir()
    write_jsonl(directory / "train.jsonl", [texts[0], texts[1]])
    table = pa.table({"n": [1, 2], "qa": [{"choices": ["a", text]} for text in texts[1:3]]})
    parquet.write_table(table, directory / "test.parquet")
    (directory / "validation.csv").write_text(f'"{texts[3]}, ",a,b\n')  # without a header
    (directory / "task.json").write_text(json.dumps({"examples": [{"input": texts[4]}]}, indent=1))
    write_jsonl(tmp_path / "in.jsonl", texts)
    result = pack(tmp_path / "in.jsonl", decontaminate=directory)
    hits = {item.name: item.hits for item in result.manifest.curation.references}
    assert hits == {"task.json": 1, "test.parquet": 2, "train.jsonl": 2, "validation.csv": 1}
    assert result.ledger.documents == 1
    write_jsonl(directory / "train.jsonl", [texts[5]])
    with pytest.raises(DistpackError, match="other input"):
        pack(tmp_path / "in.jsonl", decontaminate=directory)


def test_later_phase_omits_the_copies_in_an_added_source(pack, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}]}
    texts = [f"Document {number}" for number in range(40)]
    files = {"a": texts[:30], "b": texts[::-1], "c": [chat] * 2}
    for name, records in files.items():
        write_jsonl(tmp_path / f"{name}.jsonl", records)
    sources = [{"name": name, "path": tmp_path / f"{name}.jsonl"} for name in files]
    sources[2]["task"] = "chat"
    settings = {"dedup": "exact", "tokenizer": SMOL}
    first = pack(name="first", sources=sources[:1], token_budget=40, **settings)
    second = pack(sources=sources, after=tmp_path / "first", **settings)
    assert second.ledger.duplicate_documents == 31 and distpack.verify(tmp_path / "out") == []
    keys = {*reconstruct_documents(tmp_path / "first"), *reconstruct_documents(tmp_path / "out")}
    assert first.ledger.packed_documents < 30 and len(keys) == 41


def test_source_without_kept_documents(pack, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [QUESTION])
    shutil.copy(tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    sources = [{"name": name, "path": tmp_path / f"{name}.jsonl"} for name in "ab"]
    settings = {"sources": sources, "dedup": "exact", "vocab_size": 270, "seq_len": 64}
    assert (
        run_job("run", None, tmp_path / "run", train_sample=100, **settings).ledger.documents == 1
    )
    with pytest.raises(DistpackError, match="'b' has no document left"):
        pack(sources=[source | {"weight": 1} for source in sources], dedup="exact")
    with pytest.raises(DistpackError, match="--decontaminate removes 1"):
        pack(tmp_path / "a.jsonl", decontaminate=tmp_path / "b.jsonl")
    write_jsonl(tmp_path / "b.jsonl", ["too short"])
    with pytest.raises(DistpackError, match="can match nothing"):
        pack(tmp_path / "a.jsonl", decontaminate=tmp_path / "b.jsonl")


@pytest.mark.parametrize("setting", [{"dedup_threshold": 0.9}, {"decontaminate_ngram": 8}])
def test_setting_without_its_feature_is_refused(pack, corpus, setting):
    with pytest.raises(DistpackError, match="needs"):
        pack(corpus, dedup="exact", **setting)
