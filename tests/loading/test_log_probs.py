"""Kept fields in the view, and the losses built on them, against unpacked sequences."""

import copy
import json
import re
import shlex

import numpy as np
import pytest
import torch
from loading import unpacked
from support.jobs import ROOT, SMOL, read_rows, run_job
from support.models import build_tiny_model
from support.texts import write_jsonl
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import distpack
from distpack import Collator, Loader
from distpack.cli import main


@pytest.mark.parametrize("attention", ["mask", "padded"])
@pytest.mark.parametrize("name", ["text", "chat", "shared", "duplicated"])
@torch.no_grad()
def test_log_probs_equal_those_of_unpacked_sequences(packed, name, attention):
    model, view = build_tiny_model(), Loader(packed / name, 2, shuffle=False)[0]
    expected, expected_sums = torch.zeros(view.shape), []
    for row_index, row in enumerate(read_rows(packed / name)[:2]):
        ids, labels = torch.tensor(row["input_ids"]), row.get("labels", row["input_ids"])
        branch_ids = row.get("branch_ids", [0] * len(ids))
        for span in unpacked.iter_spans(row):
            for branch_id in range(max(branch_ids[span]) + 1):
                path = [i for i in range(len(ids))[span] if branch_ids[i] in (-1, branch_id)]
                log_probs = model(ids[None, path]).logits[0].log_softmax(-1)
                for position, index in enumerate(path[1:]):
                    if labels[index] >= 0:
                        expected[row_index, index] = log_probs[position, labels[index]]
            expected_sums.append(expected[row_index, span].sum())
    logits = model(**Collator(attention=attention)(view)).logits
    assert_close(distpack.token_log_probs(view, logits), expected)
    assert_close(distpack.sequence_log_probs(view, logits), torch.stack(expected_sums))


@pytest.mark.parametrize("file_format", ["arrow", "parquet"])
def test_fields_align_with_sequences_and_keep_their_dtypes_on_every_rank(
    tmp_path, packed, monkeypatch, file_format
):
    monkeypatch.setattr("distpack.stages.pack.shards.MIN_INDEXED_SHARD_BYTES", 0)
    records = [
        {"prompt": "p", "answers": list("abc")[: 2 + index % 2], "id": 2**62 + index}
        | {"ranks": [index, 1, 2][: 2 + index % 2], "models": list("xyz")[: 2 + index % 2]}
        | {"url": f"u{index}", "flag": index % 2 == 0 if index else None}
        for index in range(23)
    ]
    dtypes = {"id": "int64", "ranks": "float64", "models": "O", "url": "O", "flag": "O"}
    settings = {"tokenizer": packed / "tokenizer", "task": "preference", "format": file_format}
    path = write_jsonl(tmp_path / "records.jsonl", records)
    run_job("pack", path, tmp_path / "out", seq_len=100, keep_fields=list(dtypes), **settings)
    row_count = len(read_rows(tmp_path / "out"))
    loaders = (Loader(tmp_path / "out", row_count + 4, rank=rank, world_size=2) for rank in (0, 1))
    views = [micro_batch for loader in loaders for micro_batch in loader[0].split(2)]
    sequence_counts = [len(view.roster_rows) for view in views]
    assert sum(sequence_counts) == 23 and 0 in sequence_counts
    for view in views:
        assert view.global_batch.sequence_count == 23
        assert {name: values.dtype for name, values in view.fields.items()} == dtypes
        view_records = [records[index] for index in view.roster_rows["record"]]
        width = max((len(record["answers"]) for record in view_records), default=1)
        assert view.fields["ranks"].shape == (len(view_records), width)
        for index, record in enumerate(view_records):
            expected = record | {"ranks": [*record["ranks"], np.nan][:width]}
            expected["models"] = [*record["models"], None][:width]
            for name, values in view.fields.items():
                np.testing.assert_array_equal(values[index], expected[name])
    with pytest.raises(KeyError, match="--keep-fields label"):
        views[0].fields["label"]


def compute_kto_loss(model, reference_model, rows, records):
    losses = []
    for row in rows:
        for span, record_index in zip(unpacked.iter_spans(row), row["seq_record"]):
            tokens = row["input_ids"][span], row["labels"][span]
            log_ratio = unpacked.sum_log_probs(model, *tokens)
            log_ratio = log_ratio - unpacked.sum_log_probs(reference_model, *tokens)
            value = torch.sigmoid(0.1 * log_ratio)
            losses.append(1 - value if records[record_index]["label"] else value)
    return torch.stack(losses).mean()


def compute_reward_loss(model, _, rows, records):
    record_indices = [index for row in rows for index in row["seq_record"]]
    rewards = [torch.tensor(records[index]["rewards"]) for index in record_indices]
    scores = unpacked.score_answers(model, rows)
    return -torch.stack([(r - r.mean()) @ s for r, s in zip(rewards, scores)]).mean()


@pytest.mark.parametrize(
    ("heading", "compute_loss"),
    [
        ("Unpaired feedback (KTO)", compute_kto_loss),
        ("Several answers with rewards", compute_reward_loss),
    ],
)
def test_recipe_has_the_gradient_of_unpacked_training(tmp_path, monkeypatch, heading, compute_loss):
    (tmp_path / "jobs").symlink_to(ROOT / "jobs")
    monkeypatch.chdir(tmp_path)
    section = (ROOT / "docs/recipes.md").read_text("utf-8").split(f"\n## {heading}\n")[1]
    command, program, *_ = re.findall(r"```\w+\n(.*?)```", section, re.S)
    arguments = shlex.split(command.replace("\\\n", ""))[1:]
    assert SMOL in arguments and main(arguments) == 0
    model, steps = build_tiny_model(vocab_size=49152), []
    reference_model = copy.deepcopy(model)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: model)

    def record_step(*_):
        gradient = parameters_to_vector(parameter.grad for parameter in model.parameters())
        rows = scope["view"].selection["row"]
        steps.append((parameters_to_vector(model.parameters()).detach(), gradient, rows))

    with register_optimizer_step_pre_hook(record_step):
        exec(program, scope := {})
    input_path, output_directory = tmp_path / arguments[1], tmp_path / arguments[3]
    records = list(map(json.loads, input_path.read_text().splitlines()))
    stored_rows = read_rows(output_directory)
    assert len(steps) >= 2
    for weights, gradient, row_indices in (steps[0], steps[-1]):
        vector_to_parameters(weights, model.parameters())
        rows = [stored_rows[index] for index in row_indices if index >= 0]
        loss = compute_loss(model, reference_model, rows, records)
        expected = unpacked.compute_gradient(model, loss)
        assert unpacked.compute_relative_error(gradient, expected) < 1e-4
