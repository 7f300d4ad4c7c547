"""`--format bin`, `--sequence-multiple` and `--bos`, against ids from `tokenizers`."""

import json
from itertools import pairwise

import numpy as np
import pytest
from support.jobs import load_backend_tokenizer, read_sequences, reconstruct_documents, run_job
from support.texts import write_jsonl
from tokenizers import Tokenizer, models, processors

import distpack
from distpack import DistpackError
from distpack.driver.inspection import iter_inspect_lines

EOS = "<|endoftext|>"


@pytest.fixture(scope="module")
def documents(texts, tokenizer):
    """The ids of each text, followed by EOS."""
    backend = load_backend_tokenizer(tokenizer)
    encodings = backend.encode_batch([text for text in texts if text])
    return [[*encoding.ids, backend.token_to_id(EOS)] for encoding in encodings]


def read_flat_file(path, dtype="<u2", signature=(20240520, 1)):
    """Read a file as llm.c and modded-nanogpt do."""
    header, token_ids = np.fromfile(path, "<i4", 256), np.memmap(path, dtype, "r", offset=1024)
    assert header.tolist() == [*signature, len(token_ids)] + [0] * 253
    return token_ids.tolist()


def read_flat_documents(output, eos_id, split="train"):
    documents = []
    for path in sorted(output.glob(f"data/{split}-*")):
        token_ids = read_flat_file(path)
        ends = [index + 1 for index, token_id in enumerate(token_ids) if token_id == eos_id]
        assert ends[-1] == len(token_ids)
        documents += [token_ids[start:end] for start, end in pairwise([0, *ends])]
    return documents


def test_bin_holds_every_document_whole_and_shuffled(tmp_path, corpus, tokenizer, documents):
    settings = {"tokenizer": tokenizer, "format": "bin", "shard_tokens": 9000, "validation": 0.1}
    result = run_job("pack", corpus, tmp_path, seq_len=16, **settings)
    train, validation = (
        read_flat_documents(tmp_path, documents[0][-1], split) for split in ("train", "validation")
    )
    assert validation and sorted(train + validation) == sorted(documents)
    input_indices = [documents.index(document) for document in train]
    assert abs(np.corrcoef(input_indices, np.arange(len(train)))[0, 1]) < 0.2
    assert json.loads((tmp_path / "manifest.json").read_bytes())["dtype"] == "uint16"
    assert result.ledger.packed_tokens == sum(map(len, documents))
    assert distpack.verify(tmp_path) == [] and "Megatron" not in result.summary
    text = "\n".join(iter_inspect_lines(str(tmp_path), rows=1, start=3, tokens=9))
    assert f"document ({len(train[3]):,} tokens)" in text
    with pytest.raises(DistpackError, match="Pack with --format arrow"):
        distpack.Loader(tmp_path, 1)


def test_unshuffled_bin_keeps_the_order_with_no_empty_file(
    tmp_path, corpus, tokenizer, documents, monkeypatch
):
    monkeypatch.setattr("distpack.corpus.files.INPUT_SPLIT_BYTES", 50_000)
    monkeypatch.setattr("distpack.stages.pack.partitions.GROUP_TOKENS", 10_000)
    monkeypatch.setattr("distpack.stages.pack.shuffle.FAN_OUT", 4)
    settings = {"format": "bin", "shuffle": False, "shard_tokens": 1}
    result = run_job("pack", corpus, tmp_path, tokenizer=tokenizer, **settings)
    assert len(result.manifest.shards) > 4
    assert read_flat_documents(tmp_path, documents[0][-1]) == documents


def test_bin_mixes_sources_and_widens_large_ids(tmp_path):
    vocab = {str(token_id): token_id for token_id in range(70_000)}
    Tokenizer(models.WordLevel(vocab, "0")).save(str(tmp_path / "tokenizer.json"))
    records = {"a": [7, 69_999, 69_999, 1], "b": [5, 5]}  # the first has BOS and EOS already
    sources = [
        {"name": name, "path": tmp_path / f"{name}.jsonl", "weight": weight}
        for name, weight in (("a", 3), ("b", 1))
    ]
    for name, token_ids in records.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [{"input_ids": token_ids}] * 100)
    settings = {"tokenizer": tmp_path / "tokenizer.json", "task": "tokens", "bos": "7", "eos": "1"}
    result = run_job("pack", None, tmp_path / "output", sources=sources, format="bin", **settings)
    token_ids = read_flat_file(tmp_path / "output/data/train-00000.bin", "<u4", (20240801, 7))
    actual = np.reshape(token_ids, (-1, 4)).tolist()
    assert sorted(actual) == [[7, 5, 5, 1]] * 100 + [records["a"]] * 300
    assert [7, 5, 5, 1] in actual[:50] and [7, 5, 5, 1] in actual[-50:]
    assert result.manifest.dtype == "uint32" and distpack.verify(tmp_path / "output") == []


@pytest.mark.parametrize("settings", [{}, {"strategy": "first-fit", "format": "parquet"}])
def test_padding_is_aligned_counted_and_removable(tmp_path, corpus, tokenizer, documents, settings):
    output, settings = tmp_path / "output", settings | {"tokenizer": tokenizer, "seq_len": 96}
    result = run_job("pack", corpus, output, sequence_multiple=12, **settings)
    pieces = [ids[start : start + 96] for ids in documents for start in range(0, len(ids), 96)]
    sequences, row_lengths = read_sequences(output), np.zeros(result.stats.num_packed_sequences)
    for sequence, piece in zip(sequences, pieces, strict=True):
        padding = -len(piece) % 12
        assert sequence["input_ids"] == piece + documents[0][-1:] * padding
        assert sequence["assistant_masks"] == [True] * len(piece) + [False] * padding
        assert sequence["padding"] == padding
        row_lengths[sequence["row"]] += sequence["lengths"]
    assert row_lengths.max() == 96
    assert result.ledger.packed_tokens == result.stats.tokens == sum(map(len, documents))
    assert result.ledger.padding_tokens == row_lengths.sum() - result.stats.tokens
    assert result.manifest.splits["train"].lower_bound >= row_lengths.sum() / 96
    assert distpack.verify(output) == []
    text = "\n".join(iter_inspect_lines(str(output), rows=20, start=0, tokens=99))
    assert "no row 9999" in "".join(iter_inspect_lines(str(output), rows=1, start=9999, tokens=9))
    assert f"{EOS}⟧" in text and f"⟧{EOS}" not in text
    run_job("pack", output, tmp_path / "repacked", **settings)
    repacked = read_sequences(tmp_path / "repacked")
    pieces_with_targets = sorted(piece for piece in pieces if len(piece) > 1)
    assert sorted(sequence["input_ids"] for sequence in repacked) == pieces_with_targets


def test_bos_starts_each_document_once(tmp_path, corpus, tokenizer, documents):
    backend = load_backend_tokenizer(tokenizer)
    backend.add_special_tokens(["<old>", "<new>"])
    old_id, new_id = map(backend.token_to_id, ("<old>", "<new>"))
    backend.post_processor = processors.TemplateProcessing("<old> $A", None, [("<old>", old_id)])
    backend.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer": tmp_path / "tokenizer.json", "seq_len": 64, "eos": EOS}
    result = run_job("pack", corpus, tmp_path / "output", bos="<new>", **settings)
    actual = list(reconstruct_documents(tmp_path / "output").values())
    assert actual == [[new_id, *ids] for ids in documents]
    assert result.ledger.framing_tokens == 2 * len(documents)
    config = json.loads((tmp_path / "output/tokenizer_config.json").read_bytes())
    assert config["bos_token"] == "<new>"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"format": "bin", "task": "chat"}, "bin stores no labels"),
        ({"format": "bin", "overflow": "drop"}, "bin writes whole documents"),
        ({"format": "bin", "strategy": "concat"}, "bin writes whole documents"),
        ({"format": "bin", "sequence_multiple": 8}, "padding would be trained"),
        ({"format": "megatron", "sequence_multiple": 8}, "padding would be trained"),
        ({"strategy": "concat", "sequence_multiple": 8}, "fills every row"),
        ({"task": "preference", "sequence_multiple": 8}, "cannot align the answers"),
        ({"sequence_multiple": 24}, "Pass --seq-len 48"),
        ({"sequence_multiple": 0}, "Invalid sequence_multiple=0"),
        ({"task": "chat", "bos": EOS}, "Omit --bos"),
        ({"bos": "<absent>"}, "to --bos"),
        ({"command": "run", "tokenizer": None, "vocab_size": 300, "bos": "<absent>"}, "to --bos"),
    ],
)
def test_invalid_combinations_write_nothing(tmp_path, corpus, tokenizer, settings, message):
    settings = {"command": "pack", "tokenizer": tokenizer, "seq_len": 64} | settings
    with pytest.raises(DistpackError, match=message):
        run_job(inputs=corpus, output=tmp_path / "output", **settings)
    assert not (tmp_path / "output").exists()
