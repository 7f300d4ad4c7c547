"""`distpack.loss` and a model's own loss agree with unpacked sequences, and add up."""

import copy
import pickle

import numpy as np
import pytest
import torch
from loading import unpacked
from support.jobs import read_rows, run_job
from support.models import VOCAB_SIZE, build_tiny_model
from support.texts import write_jsonl
from torch.testing import assert_close
from transformers import BartConfig, BartForCausalLM

import distpack
from distpack import Collator, DistpackError, Loader, Masking, Objective


@pytest.mark.parametrize(
    ("objective", "weights"),
    [
        (None, (1, 1)),
        (Objective(retention=0.1), (1, 0.1)),
        (Objective(autoregressive=0), (0, 1)),
        (Objective(autoregressive=2, retention=2), (2, 2)),
    ],
)
def test_replay_tokens_count_like_others_times_their_coefficient(packed, objective, weights):
    model, stored_rows = build_tiny_model(), read_rows(packed / "text")[:8]
    assert {source for row in stored_rows for source in row["seq_source"]} == {0, 1}
    view = Loader(packed / "text", 8, shuffle=False, objective=objective)[0]
    outputs = model(**Collator(model)(view))
    expected = unpacked.compute_causal_loss(model, stored_rows, weights)
    assert_close(distpack.loss(view, outputs.logits), expected)
    # A model's own loss has no per-source weights, so it must be absent rather than different.
    assert_close(outputs.loss, expected if weights[0] == weights[1] else None)


def test_an_unset_coefficient_keeps_the_default_of_the_task(packed):
    objective = Objective(retention=0.5)
    assert Loader(packed / "text", 1, objective=objective)[0].objective.tolist() == [1, 0, 0.5, 0]
    assert Loader(packed / "shared", 1, objective=objective)[0].objective.tolist() == [0, 0, 0.5, 1]
    with pytest.raises(DistpackError, match="requires masking"):
        Loader(packed / "bert", 1, objective=Objective(masked=1))


@pytest.mark.parametrize("is_causal", [True, False])
def test_masked_training_of_a_causal_architecture_follows_its_direction(packed, is_causal):
    model = build_tiny_model("Mistral", is_causal=is_causal)
    view = Loader(packed / "bert", 2, shuffle=False, masking=Masking())[0]
    outputs, rows = model(**Collator(model)(view)), read_rows(packed / "bert")[:2]
    expected = unpacked.compute_masked_loss(model, rows, view.token_ids, view.mask_labels)
    assert_close(distpack.loss(view, outputs.logits), expected)
    assert outputs.loss is None  # the model would shift the labels


def build_bart_decoder():
    """Its loss neither shifts the labels nor accepts `num_items_in_batch`."""
    sizes = {"d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 4}
    torch.manual_seed(0)
    return BartForCausalLM(BartConfig(vocab_size=VOCAB_SIZE, decoder_ffn_dim=32, **sizes)).eval()


@pytest.mark.parametrize(
    ("name", "output", "masking", "knows_model"),
    [
        ("Llama", "text", None, True),
        ("Llama", "shared", None, True),
        ("Mamba", "text", None, False),
        ("Mamba", "shared", None, True),
        ("BART", "text", None, True),
        ("BERT", "bert", Masking(), True),
        ("BERT", "bert", Masking("diffusion"), True),
        ("RoBERTa", "bert", Masking(), False),
        ("ModernBERT", "bert", Masking(), True),
    ],
)
def test_losses_add_up_over_micro_batches_and_ranks(packed, name, output, masking, knows_model):
    model = build_bart_decoder() if name == "BART" else build_tiny_model(name)
    collator = Collator(model if knows_model else None)
    has_model_loss = output != "shared" and (masking is None or masking.style == "bert")

    def compute_losses(view):
        batch = copy.deepcopy(pickle.loads(pickle.dumps(collator(view)))).to("cpu")
        outputs = model(**batch)
        assert (outputs.loss is not None) == has_model_loss
        loss = distpack.loss(view, outputs.logits, reference_free=True)
        return torch.stack([loss, outputs.loss if has_model_loss else loss])

    options = {"masking": masking, "world_size": 4}
    views = [Loader(packed / output, 5, rank=rank, **options)[0] for rank in range(4)]
    parts = [compute_losses(part) for view in views for part in view.split(1)]
    expected = compute_losses(Loader(packed / output, 5, masking=masking)[0])[0]
    assert_close(sum(parts), expected.expand(2))
    assert parts[-1].tolist() == [0, 0]
    assert not unpacked.compute_gradient(model, parts[-1].sum()).any()


@pytest.mark.filterwarnings("ignore")
def test_the_masked_model_loss_adds_up_under_torch_compile(packed):
    model = build_tiny_model("BERT", num_hidden_layers=1)
    part = next(Loader(packed / "bert", 4, masking=Masking())[0].split(2))
    outputs = torch.compile(model, backend="eager")(**Collator(model)(part))
    assert_close(outputs.loss, distpack.loss(part, outputs.logits))


@pytest.mark.parametrize("layout", ["shared", "duplicated"])
@pytest.mark.parametrize("attention", ["mask", "padded"])
def test_branch_log_probs_equal_separate_passes(packed, layout, attention):
    model, view = build_tiny_model(), Loader(packed / layout, 4, shuffle=False)[0]
    scores = distpack.branch_log_probs(view, model(**Collator(attention)(view)).logits)
    expected = unpacked.score_answers(model, read_rows(packed / layout)[:4])
    assert_close(scores, torch.nn.utils.rnn.pad_sequence(expected, True, -np.inf))
    assert scores.isneginf().any()


def test_every_form_of_reference_gives_the_dpo_loss(packed, tmp_path):
    model, reference_model, output = build_tiny_model(), build_tiny_model(seed=1), packed / "shared"
    view = Loader(output, 4, shuffle=False)[0]
    logits = model(**Collator(model)(view)).logits
    reference_logits = reference_model(**Collator()(view)).logits  # in another layout
    scores = distpack.branch_log_probs(view, reference_logits)
    torch.save(distpack.compute_reference_log_probs(reference_model, output, 3), tmp_path / "cache")
    expected = unpacked.compute_preference_loss(
        model, reference_model, read_rows(output)[:4], beta=0.3
    )
    for reference in (
        {"reference_logits": reference_logits},
        {"reference_log_probs": scores},
        {"reference_log_probs": scores.detach().numpy()},
        {"reference_log_probs": torch.load(tmp_path / "cache")},
    ):
        loss = distpack.loss(view, logits, beta=0.3, **reference)
        assert_close(loss, expected)
        assert not unpacked.compute_gradient(reference_model, loss).any()
    for arguments, message in [
        ({}, "reference_free=True, got none"),
        ({"reference_free": True, "reference_log_probs": scores}, "exactly one"),
        ({"reference_log_probs": scores[:1]}, "in the shape"),
        ({"reference_log_probs": {}}, "no entry"),
        ({"reference_logits": reference_logits[:, :-1]}, "logits has the shape"),
    ]:
        with pytest.raises(DistpackError, match=message):
            distpack.loss(view, logits, **arguments)


def test_a_batch_or_a_model_output_is_not_taken_for_a_view_or_logits(packed):
    model, view = build_tiny_model(), Loader(packed / "shared", 1)[0]
    outputs = model(**(batch := Collator()(view)))
    for function in (distpack.loss, distpack.branch_log_probs):
        with pytest.raises(DistpackError, match="view must be .* before collation, got Batch"):
            function(batch, outputs.logits)
        with pytest.raises(DistpackError, match="logits must be a tensor.* got CausalLMOutput"):
            function(view, outputs)


def test_padded_logits_are_not_mistaken_for_packed_ones(tmp_path, tokenizer):
    """Three sequences in two rows and a padding row: both layouts would have the shape (3, 8)."""
    records = [{"input_ids": list(range(9, 9 + length))} for length in (8, 4, 3)]
    path = write_jsonl(tmp_path / "ids.jsonl", records)
    run_job("pack", path, tmp_path / "out", tokenizer=tokenizer, task="tokens", seq_len=8)
    model, view = build_tiny_model(), Loader(tmp_path / "out", 3)[0]
    assert sorted(view.roster_rows["length"]) == [3, 4, 8]
    expected = unpacked.compute_causal_loss(model, read_rows(tmp_path / "out"))
    assert_close(distpack.loss(view, model(**Collator()(view)).logits), expected)


@pytest.mark.parametrize("attention", ["positions", "padded"])
def test_canaries_accept_a_small_update_and_reject_a_large_one(packed, attention):
    view = Loader(packed / "text", 2)[3]
    canary_view, stored_row = view.canary_view(), read_rows(packed / "text", "validation")[0]
    assert canary_view.token_ids[0, :5].tolist() == stored_row["input_ids"][:5]
    token_ids = Collator(attention)(canary_view)["input_ids"]
    correct = torch.nn.functional.one_hot(token_ids.roll(-1, 1), VOCAB_SIZE) * 9.0
    assert distpack.check_canaries(view, correct, correct * 1.01).accepted
    is_second_row = canary_view.roster_rows["row"] == 1
    indices = np.flatnonzero(is_second_row) if attention == "padded" else [1]
    regressed = correct.clone()
    regressed[indices] = regressed[indices].roll(1, -1)
    report = distpack.check_canaries(view, correct, regressed)
    assert not report.accepted and report.retained.tolist() == [1, 0, 1, 1, 1, 1, 1, 1]
    assert report.drift[1] == pytest.approx(9) and report.drift[0] == 0
