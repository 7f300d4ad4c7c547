import numpy as np
import pytest
import torch
from support.jobs import SMOL, run_job
from support.models import build_tiny_model
from support.texts import write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from distpack import SeqIo, StepIo, TransformersStep, greedy_decode
from distpack.cli import main


def test_any_step_function_is_driven_through_its_names():
    io = StepIo("t", "p", "l", "n", [SeqIo("p2", "l2", "n2")])
    history = [[], []]

    def predict_sum(tensors):
        for index, names in enumerate(io.sequences):
            if tensors[names.position][0] >= 0:
                assert tensors[names.position][0] == len(history[index])
                assert tensors[names.next][0] == tensors["t"][index]
                history[index].append(int(tensors["t"][index]))
                tensors[names.logits] = np.eye(10)[sum(history[index]) % 10]

    assert greedy_decode(predict_sum, io, [[1], [1, 1, 1]], 5, eos=6) == [[1, 2, 4, 8, 6], [3, 6]]


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", SMOL])
def test_batched_decoding_equals_generate(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompts = tokenizer(["The", "One, two, three, four,", "It was late when the train"])[
        "input_ids"
    ]
    stop, io = tokenizer(",")["input_ids"], StepIo.for_batch(3)
    options = {"do_sample": False, "max_new_tokens": 8, "eos_token_id": stop}
    expected = [model.generate(torch.tensor([p]), **options)[0, len(p) :].tolist() for p in prompts]
    assert len(set(map(len, expected))) > 1
    assert greedy_decode(TransformersStep(model, io), io, prompts, 8, stop) == expected


def test_generate_shows_prompts_beside_true_continuations(tmp_path, packed, capsys):
    texts = [f"Chapter {n}: one two three four five six" for n in range(40)]
    name, out = "distilbert/distilgpt2", str(tmp_path / "out")
    run_job(
        "pack",
        write_jsonl(tmp_path / "a.jsonl", texts),
        out,
        tokenizer=name,
        seq_len=32,
        validation=0.3,
    )
    assert main(["generate", out, "--model", name, "--prompts", "2"]) == 0
    printed = capsys.readouterr().out
    assert (
        printed.count(": one two\n model: ") == 2
        and "true:  three four five six<|endoftext|>" in printed
    )
    build_tiny_model().save_pretrained(tmp_path / "tiny")
    assert main(["generate", out, "--model", str(tmp_path / "tiny")]) == 1
    assert "another vocabulary" in capsys.readouterr().err
    assert main(["generate", str(packed / "chat"), "--model", str(tmp_path / "tiny")]) == 0
    assert capsys.readouterr().out.count("<|assistant|>\\n\n model: ") == 4


@pytest.mark.parametrize(
    "name", ["Mamba", "Mamba-2", "RWKV", "Qwen3.5", "LFM2", "Bamba", "BLOOM", "Gemma 3", "MPT"]
)
@pytest.mark.parametrize("uses_prefill", [True, False])
@torch.no_grad()
def test_cached_decoding_equals_recomputing_each_sequence_alone(name, uses_prefill):
    model, io = build_tiny_model(name, tie_word_embeddings=False), StepIo.for_batch(3)
    prompts, expected = [[5], list(range(20, 31)), [7, 8, 9]], []
    for prompt in prompts:
        token_ids = list(prompt)
        for _ in range(6):
            logits = model(torch.tensor([token_ids]), use_cache=False).logits
            token_ids.append(int(logits[0, -1].argmax()))
        expected.append(token_ids[len(prompt) :])
    stop_id = expected[0][2]
    expected = [ids[: ids.index(stop_id) + 1] if stop_id in ids else ids for ids in expected]
    step = TransformersStep(model, io)
    assert (
        greedy_decode(step if uses_prefill else step.__call__, io, prompts, 6, stop_id) == expected
    )


def test_generate_stops_at_the_end_of_a_chat_turn(tmp_path, packed, capsys):
    tokenizer, model = AutoTokenizer.from_pretrained(packed / "chat"), build_tiny_model("RWKV")
    end_of_turn_id = tokenizer.convert_tokens_to_ids("<|end|>")
    assert end_of_turn_id not in (tokenizer.eos_token_id, model.generation_config.eos_token_id)
    with torch.no_grad():  # always predict the end of the turn
        model.rwkv.ln_out.weight.zero_()
        model.rwkv.ln_out.bias.fill_(1)
        model.head.weight[end_of_turn_id] = 9
    model.save_pretrained(tmp_path)
    assert main(["generate", str(packed / "chat"), "--model", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count(" model: <|end|>\n") == 4
