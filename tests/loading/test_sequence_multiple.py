"""The padding of `--sequence-multiple` changes neither the loss nor the gradient."""

import numpy as np
import pytest
from datasets import load_dataset
from loading import unpacked
from support.chats import build_chat
from support.jobs import read_rows, run_job
from support.models import build_tiny_model
from support.texts import generate_documents, write_jsonl
from torch.testing import assert_close
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

import distpack
from distpack import Collator, Loader, Masking, PackedDataset


@pytest.fixture(scope="module")
def padded(tmp_path_factory, packed, tokenizer):
    directory, texts = tmp_path_factory.mktemp("padded"), generate_documents(20, seed=5)
    chats = [{"messages": build_chat(text[:12], text[:30] + ".")} for text in texts]
    jobs = {
        "text": (packed / "replay.jsonl", tokenizer, "text"),
        "bert": (packed / "replay.jsonl", packed / "bert", "text"),
        "chat": (write_jsonl(directory / "chats.jsonl", chats), packed / "tokenizer", "chat"),
    }
    for name, (inputs, tokenizer_directory, task) in jobs.items():
        settings = {"tokenizer": tokenizer_directory, "task": task, "seq_len": 128}
        run_job("pack", inputs, directory / name, sequence_multiple=8, **settings)
    return directory


def list_unpadded_sequences(row):
    """Return each sequence of a stored row, without its padding, as a row of its own."""
    names = row.keys() & {"input_ids", "labels"}
    return [
        {name: row[name][span.start : span.stop - padding] for name in names}
        | {"seq_lengths": [span.stop - span.start - padding], "seq_source": [0]}
        for span, padding in zip(unpacked.iter_spans(row), row["seq_padding"])
    ]


@pytest.mark.parametrize("layout", ["positions", "mask", "padded"])
@pytest.mark.parametrize("name", ["text", "chat"])
def test_the_gradient_is_that_of_the_unpadded_sequences(padded, name, layout):
    model, rows = build_tiny_model(), read_rows(padded / name)[:2]
    sequences = [sequence for row in rows for sequence in list_unpadded_sequences(row)]
    view = Loader(padded / name, 2, shuffle=False)[0]
    view.validate()
    token_count = sum(len(sequence["input_ids"]) for sequence in sequences)
    assert (view.kinds > 0).sum() == token_count < sum(len(row["input_ids"]) for row in rows)
    collator, expected = (
        Collator(model, attention=layout),
        unpacked.compute_causal_loss(model, sequences),
    )
    outputs = model(**collator(view))
    assert_close(distpack.loss(view, outputs.logits), expected)
    assert_close(*(unpacked.compute_gradient(model, loss) for loss in (outputs.loss, expected)))
    assert_close(model(**collator(rows)).loss, expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["text", "chat"])
def test_trl_does_not_train_on_padding(padded, tmp_path, name):
    model, rows = build_tiny_model(), read_rows(padded / name)
    settings = {"use_cpu": True, "bf16": False, "per_device_train_batch_size": len(rows)}
    trainer = SFTTrainer(
        model,
        SFTConfig(tmp_path, max_length=None, **settings),
        Collator(model),
        load_dataset(str(padded / name), split="train"),
        processing_class=AutoTokenizer.from_pretrained(padded / name),
    )
    (batch,) = trainer.get_train_dataloader()
    sequences = [sequence for row in rows for sequence in list_unpadded_sequences(row)]
    expected = [s.get("labels", s["input_ids"])[1:] for s in sequences]
    actual = batch["labels"][batch["labels"] >= 0].tolist()
    assert sorted(actual) == sorted(label for labels in expected for label in labels if label >= 0)


def test_attention_boundaries_are_aligned(padded):
    collator, dataset = Collator("cu_seqlens", tensors="numpy"), PackedDataset(padded / "text")
    for rows in (*Loader(dataset, 4), dataset.__getitems__([0, 1, 2])):
        batch = collator(rows)
        assert not (batch["cu_seq_lens_q"] % 8).any()
        starts = np.flatnonzero(batch["position_ids"] == 0)
        assert starts.tolist() == batch["cu_seq_lens_q"][:-1].tolist()


def test_a_bidirectional_model_does_not_attend_to_padding(padded):
    model, row = build_tiny_model("BERT"), read_rows(padded / "bert")[0]
    view = Loader(padded / "bert", 1, shuffle=False, masking=Masking(rate=0.5))[0]
    sequences = list_unpadded_sequences(row)
    masked_ids, labels = (
        np.array([np.roll(port[0], -span.start) for span in unpacked.iter_spans(row)])
        for port in (view.token_ids, view.mask_labels)
    )
    labels[np.arange(128) >= np.array([s["seq_lengths"] for s in sequences])] = -100
    assert any(row["seq_padding"])
    expected = unpacked.compute_masked_loss(model, sequences, masked_ids, labels)
    assert_close(distpack.loss(view, model(**Collator(model)(view)).logits), expected)
