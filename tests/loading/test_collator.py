"""Layout selection, the probe, and each layout's equality with unpacked sequences."""

import pickle
import random
import subprocess
import sys
import tracemalloc
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from loading import unpacked
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from support.jobs import GPT2, SMOL, read_rows, run_job
from support.models import build_tiny_model
from support.texts import write_jsonl
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    ConvBertConfig,
    ConvBertForMaskedLM,
    T5Config,
    T5ForConditionalGeneration,
    modeling_flash_attention_utils,
)

import distpack
from distpack import Collator, DistpackError, Loader, Masking


def assert_matches_unpacked(model, collator, output, backward=True):
    view, stored_rows = Loader(output, 3, shuffle=False)[0], read_rows(output)[:3]
    outputs = model(**collator(view).to("cpu"))
    if "branch_ids" in stored_rows[0]:
        actual = distpack.loss(view, outputs.logits, reference_free=True)
        expected = unpacked.compute_preference_loss(model, None, stored_rows)
    else:
        actual, expected = outputs.loss, unpacked.compute_causal_loss(model, stored_rows)
        assert_close(distpack.loss(view, outputs.logits), expected)
    assert_close(actual, expected)
    if backward:
        gradients = [unpacked.compute_gradient(model, loss) for loss in (actual, expected)]
        assert unpacked.compute_relative_error(*gradients) < 1e-4
    return collator.get_layout(view)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("attention", ["cu_seqlens", "positions", "mask", "padded"])
def test_each_explicit_layout_matches_unpacked_sequences(packed, attention, implementation):
    model = build_tiny_model("Gemma 3", attn_implementation=implementation)
    collator = Collator(model, attention=attention)
    for name in ("chat", "duplicated", *["shared"] * (attention in ("mask", "padded"))):
        assert assert_matches_unpacked(model, collator, packed / name) == attention


@pytest.mark.parametrize("attention", ["cu_seqlens", "positions", "mask"])
def test_an_explicit_layout_needs_no_model(packed, attention):
    for collator in (Collator(attention), Collator(attention=attention)):
        assert assert_matches_unpacked(build_tiny_model(), collator, packed / "text") == attention


@pytest.mark.parametrize("name", ["Mamba", "BLOOM", "Mistral"])
def test_a_collator_without_a_model_is_correct(packed, name):
    for output in ("text", "shared", "duplicated"):
        assert_matches_unpacked(build_tiny_model(name), Collator(), packed / output)


@pytest.mark.parametrize(
    ("name", "attention", "reason"),
    [
        ("BLOOM", "positions", "other sequences change"),
        ("BLOOM", "mask", "the model raised"),
        ("Mamba", "positions", "other sequences change"),
        ("Qwen3.5", "mask", "recurrent"),
        ("LFM2", "cu_seqlens", "the model raised"),
        ("ModernBERT", "positions", "other sequences change"),
        ("Llama 4", "positions", "attn_temperature_tuning"),
        ("Llama", "flex", "attn_implementation='flex_attention'"),
    ],
)
def test_an_incorrect_explicit_layout_is_refused(name, attention, reason):
    with pytest.raises(DistpackError, match=f"attention='{attention}' is incorrect .*{reason}"):
        Collator(build_tiny_model(name), attention=attention)


def test_a_layout_or_model_that_cannot_express_the_task_is_refused(packed):
    shared_view = Loader(packed / "shared", 2)[0]
    for collator in (Collator("positions"), Collator(build_tiny_model(), attention="cu_seqlens")):
        with pytest.raises(DistpackError, match="--layout duplicated"):
            collator(shared_view)
    with pytest.raises(DistpackError, match="'mask' is incorrect for MptForCausalLM: logits diff"):
        Collator(build_tiny_model("MPT"), attention="mask")(shared_view)
    with pytest.raises(DistpackError, match="attends to later tokens"):
        Collator(build_tiny_model("BERT"))(Loader(packed / "bert", 2)[0])
    with pytest.raises(DistpackError, match="masked training"):
        Collator("positions")(Loader(packed / "bert", 2, masking=Masking())[0])
    with pytest.raises(DistpackError, match="position_offset must be 2 .* got 0"):
        Collator(build_tiny_model("RoBERTa"), position_offset=0)
    with pytest.raises(DistpackError, match="encoder-decoder T5ForConditionalGeneration"):
        Collator(T5ForConditionalGeneration(T5Config(vocab_size=8, d_model=8, num_layers=1)))
    with pytest.raises(DistpackError, match="ConvBertForMaskedLM: .* depend on padding"):
        config = ConvBertConfig(hidden_size=48, num_hidden_layers=1, initializer_range=0.2)
        Collator(ConvBertForMaskedLM(config))
    with pytest.raises(DistpackError, match="model must be a transformers model"):
        Collator("distilbert/distilgpt2")


def test_the_probe_checks_a_window_that_is_longer_than_its_batch(packed):
    # Llama ignores this attribute, so a mask that applied it would be wrong.
    model = build_tiny_model(sliding_window=50)
    assert assert_matches_unpacked(model, Collator(model), packed / "shared") == "padded"
    assert model.config.sliding_window == 50


def test_the_probe_finds_a_leak_below_bfloat16_noise():
    model = build_tiny_model().to(torch.bfloat16)
    assert Collator(model, attention="positions").attention == "positions"

    def add_previous_token(module, inputs, embeddings):
        return embeddings + 0.01 * torch.nn.functional.pad(embeddings, (0, 0, 1, -1))

    model.model.embed_tokens.register_forward_hook(add_previous_token)
    with pytest.raises(DistpackError, match="other sequences change"):
        Collator(model, attention="positions")


def test_a_model_that_the_probe_cannot_judge_is_padded(packed):
    model = build_tiny_model("BLOOM")
    for block in model.transformer.h:
        torch.nn.init.zeros_(block.self_attention.dense.weight)
    assert Collator(model).get_layout(Loader(packed / "text", 2)[0]) == "padded"


@pytest.mark.parametrize("name", ["GPT-2", "ModernBERT", "RWKV", "big_bird"])
def test_the_probe_leaves_the_model_and_random_state_unchanged(name):
    model = build_tiny_model(name, **{"rescale_every": 1} if name == "RWKV" else {}).train()
    model.get_input_embeddings().eval()
    next(model.parameters()).grad = torch.ones_like(next(model.parameters()))

    def consume_random_numbers(*_):
        torch.rand(1)
        np.random.rand()
        random.random()

    model.get_output_embeddings().register_forward_pre_hook(consume_random_numbers)

    def capture_state():
        return {
            "weights": {name: value.tolist() for name, value in model.state_dict().items()},
            "gradients": [p.grad is not None and p.grad.tolist() for p in model.parameters()],
            "modes": [(m.training, len(m._forward_hooks), type(m)) for m in model.modules()],
            "config": model.config.to_dict(),
            "random": (torch.get_rng_state().tolist(), repr(np.random.get_state())),
            "python": random.getstate(),
        }

    expected = capture_state()
    Collator(model)
    assert capture_state() == expected


@pytest.mark.parametrize("wrapper", ["peft", "compile", "both"])
def test_wrapped_models_are_packed_and_not_compiled_by_the_probe(packed, wrapper):
    model = build_tiny_model("Mistral")
    if wrapper != "compile":
        config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        model = get_peft_model(model, config)
    graphs = []
    wrapped = (
        model if wrapper == "peft" else torch.compile(model, backend=lambda g, _: graphs.append(g))
    )
    assert assert_matches_unpacked(model, Collator(wrapped), packed / "shared") == "mask"
    assert not graphs


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("config_class", [PromptTuningConfig, PrefixTuningConfig])
def test_virtual_tokens_do_not_move_the_labels(packed, config_class):
    config = config_class(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = get_peft_model(build_tiny_model(), config)
    actual = model(**Collator(model)(Loader(packed / "chat", 3, shuffle=False)[0])).loss
    expected = unpacked.compute_causal_loss(model, read_rows(packed / "chat")[:3])
    gradients = [unpacked.compute_gradient(model, loss) for loss in (actual, expected)]
    assert unpacked.compute_relative_error(*gradients) < 1e-4


def test_a_pickled_collator_has_no_model_and_works_in_workers(packed):
    model = build_tiny_model("Gemma 3").to(torch.bfloat16)
    data = pickle.dumps(Collator(model))
    assert len(data) < 2000
    batch = next(iter(Loader(packed / "shared", 2, collate=pickle.loads(data), workers=1)))
    masks = batch.to("meta")["attention_mask"]
    assert {name: (mask.dtype, mask.device.type) for name, mask in masks.items()} == {
        "full_attention": (torch.bfloat16, "meta"),
        "sliding_attention": (torch.bfloat16, "meta"),
    }


@pytest.fixture
def flash_kernels(monkeypatch):
    """Plain torch in place of the GPU kernels, under transformers' own FlashAttention code."""
    kernels = SimpleNamespace(is_available=True, flash_attn_with_kvcache=None, __spec__=None)

    def attend(q, k, v, softmax_scale=None, causal=False):
        if not kernels.is_available:
            raise NotImplementedError("the tensors are on the CPU")
        inputs = (tensor.transpose(-3, -2) for tensor in (q, k, v))
        options = {"is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
        return scaled_dot_product_attention(*inputs, **options).transpose(-3, -2)

    def attend_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False, **_):
        spans = [slice(*bounds) for bounds in pairwise(cu_seqlens_q.tolist())]
        return torch.cat([attend(q[s], k[s], v[s], softmax_scale, causal) for s in spans])

    kernels.flash_attn_func, kernels.flash_attn_varlen_func = attend, attend_varlen
    monkeypatch.setitem(sys.modules, "flash_attn_interface", kernels)
    monkeypatch.setattr(modeling_flash_attention_utils, "_loaded_implementation", None)
    return kernels


def test_flash_attention_gets_cumulative_lengths(packed, flash_kernels):
    model = build_tiny_model()
    model.config._attn_implementation = "flash_attention_3"
    flash_kernels.is_available = False
    collator = Collator(model)  # as before `Trainer` moves the model to its GPU
    assert (
        pickle.loads(pickle.dumps(Collator(model))).get_layout(Loader(packed / "text", 2)[0])
        == "padded"
    )
    flash_kernels.is_available = True
    assert assert_matches_unpacked(model, collator, packed / "text") == "cu_seqlens"
    assert assert_matches_unpacked(model, collator, packed / "shared") == "padded"
    with pytest.raises(AssertionError):
        assert_matches_unpacked(model, Collator("positions"), packed / "text")
    with pytest.raises(DistpackError, match="above batch size 1"):
        Collator(model, attention="positions")


def test_a_hybrid_model_is_packed_if_its_kernel_honors_seq_idx(packed, monkeypatch):
    from transformers.models.lfm2 import modeling_lfm2

    convolve = modeling_lfm2.causal_conv1d_fn

    def convolve_each_sequence(states, *arguments, seq_idx=None, activation=None, **_):
        if seq_idx is None:
            return convolve(states, *arguments, activation=activation)
        lengths = seq_idx.ravel().unique_consecutive(return_counts=True)[1].tolist()
        parts = torch.cat(list(states), -1)[None].split(lengths, -1)
        joined = torch.cat(
            [convolve(part, *arguments, activation=activation) for part in parts], -1
        )
        return torch.cat(joined.chunk(len(states), -1))

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", convolve_each_sequence)
    model = build_tiny_model("LFM2")
    assert assert_matches_unpacked(model, Collator(model), packed / "text") == "positions"


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()  # FlexAttention has no backward pass on the CPU
def test_flex_attention_gets_a_block_mask_for_shared_prompts(packed):
    model = build_tiny_model("Gemma 3", attn_implementation="flex_attention")
    collator = Collator(model)
    with torch.compiler.set_stance("force_eager"):
        assert assert_matches_unpacked(model, collator, packed / "shared", False) == "flex"


@pytest.fixture(scope="module")
def long_answers(tmp_path_factory, packed):
    directory, words = tmp_path_factory.mktemp("long"), "The tide turns at six. "
    records = [
        {"prompt": words * (30 - 9 * i), "answers": ["a" + words * 25, "b" + words * 5 * i, "c"]}
        for i in range(4)
    ]
    path = write_jsonl(directory / "records.jsonl", records)
    for seq_len in (2000, 32768):
        settings = {"task": "preference", "tokenizer": packed / "tokenizer", "seq_len": seq_len}
        run_job("pack", path, directory / str(seq_len), **settings)
    return directory


def test_block_and_dense_masks_equal_the_ancestors_in_the_view(long_answers):
    view = Loader(long_answers / "2000", 2)[0]
    expected = np.zeros((2, 1, 2000, 2000), bool)
    for row, column in zip(*np.nonzero(view.kinds)):
        if (parent := view.parents[row, column]) >= 0:
            expected[row, 0, column] = expected[row, 0, parent]
        expected[row, 0, column, column] = True
    dense, is_token = distpack.attention_mask(view), view.kinds[:, None] > 0
    assert (dense[is_token] == expected[is_token]).all() and dense.any(-1).all()
    assert ((Collator("mask", "numpy")(view)["attention_mask"] == 0) == dense).all()
    mask = pickle.loads(pickle.dumps(Collator("flex")(view))).to("cpu")["attention_mask"]
    assert (create_mask(mask.mask_mod, 2, 1, 2000, 2000, "cpu").numpy() == dense).all()
    reference = create_block_mask(mask.mask_mod, 2, 1, 2000, 2000, "cpu")
    assert mask.full_kv_num_blocks.sum() > 0
    for row, _, query_block in np.ndindex(mask.full_kv_num_blocks.shape):
        full_blocks = [
            set(
                m.full_kv_indices[row, 0, query_block][
                    : m.full_kv_num_blocks[row, 0, query_block]
                ].tolist()
            )
            for m in (mask, reference)
        ]
        assert full_blocks[0] <= full_blocks[1]  # a kernel applies no mask in a full block
    blocks, required_blocks = mask.to_dense(), reference.to_dense()
    assert (blocks >= required_blocks).all() and blocks.sum() < 1.1 * required_blocks.sum()


def test_a_block_mask_takes_far_less_memory_than_a_dense_one(long_answers):
    view, collator = Loader(long_answers / "32768", 1)[0], Collator("flex")
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        collator(view)
        numpy_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    torch_bytes = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert numpy_bytes + torch_bytes < 32768**2 / 20


def test_padding_does_not_count_past_the_models_positions():
    model = build_tiny_model("GPT-2", max_position_embeddings=63)
    stored_rows = [
        {"input_ids": list(range(1, 1 + n)), "seq_lengths": [2] * (n // 2)} for n in (2, 200)
    ]
    expected = unpacked.compute_causal_loss(
        model, [r | {"seq_source": [0] * 100} for r in stored_rows]
    )
    assert_close(model(**Collator(model)(stored_rows)).loss, expected)


@pytest.mark.parametrize(("name", "limit"), [("GPT-2", 63), ("OPT", 63), ("Llama", None)])
def test_rows_beyond_the_models_embeddings_are_refused(name, limit):
    model = build_tiny_model(name, vocab_size=100, max_position_embeddings=63)
    collator = Collator(model)
    with pytest.raises(DistpackError, match="token id 100, but the model has 100 token embeddings"):
        collator([{"input_ids": [5, 100], "seq_lengths": [2]}])
    assert model(**collator([{"input_ids": [99] * 70, "seq_lengths": [63, 7]}])).loss.isfinite()
    long_rows = [{"input_ids": [5] * 64, "seq_lengths": [64]}]
    if limit is None:  # rotary positions have no table
        assert model(**collator(long_rows)).loss.isfinite()
        return
    with pytest.raises(DistpackError, match=f"has 64 tokens, .* --seq-len {limit}"):
        collator(long_rows)


def test_roberta_positions_skip_its_pad_token():
    model = build_tiny_model("RoBERTa", is_decoder=True)
    model = AutoModelForCausalLM.from_config(model.config).eval()
    row = {"input_ids": [5, 1, 6, 7, 8, 1, 1, 9, 10], "seq_lengths": [4, 5], "seq_source": [0, 0]}
    batch = Collator(model)([row])
    assert batch["position_ids"].tolist() == [[2, 1, 3, 4, 2, 1, 1, 3, 4]]
    assert_close(model(**batch).loss, unpacked.compute_causal_loss(model, [row]))


@pytest.mark.parametrize(("name", "base"), [("distilbert/distilgpt2", GPT2), (SMOL, SMOL)])
@torch.no_grad()
def test_pretrained_models_pass_the_probe_and_are_isolated(tmp_path, name, base):
    texts = ["The tide turns at six.", "Bread needs time.", "Hm"]
    run_job(
        "pack",
        write_jsonl(tmp_path / "a.jsonl", texts),
        tmp_path / "out",
        tokenizer=base,
        seq_len=24,
    )
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    collator = Collator(model, attention="mask" if name == SMOL else "positions")
    (view,), stored_rows = Loader(tmp_path / "out", 1), read_rows(tmp_path / "out")
    assert_close(model(**collator(view)).loss, unpacked.compute_causal_loss(model, stored_rows))


def test_cu_seqlens_mark_where_positions_restart(packed):
    batch = Loader(packed / "duplicated", 3, collate=Collator("cu_seqlens", "numpy"))[0]
    starts = np.flatnonzero(batch["position_ids"][0] == 0).tolist()
    assert batch["cu_seq_lens_q"].tolist() == [*starts, 600] and len(starts) >= 6
    assert (batch["seq_idx"] == np.cumsum(batch["position_ids"] == 0) - 1).all()


def test_numpy_batches_need_neither_ray_nor_torch_and_the_padding_notice_appears_once(packed):
    script = f"""
import sys, distpack
assert not {{"ray", "numba"}} & set(sys.modules)
for view in distpack.Loader({str(packed / "chat")!r}, 2):
    distpack.Collator(tensors="numpy")(view)
distpack.read_ray_dataset
assert not {{"ray", "torch"}} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Collator(model), to restore packing") == 1
