"""The programs of docs/trainers.md give the gradients of one process on unpacked sequences."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from datasets import load_dataset
from loading import unpacked
from loading.recipe_runner import INTERRUPTED_STEP, MODEL_NAME, TRAINER_RECIPES
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from support.chats import build_chat
from support.jobs import ROOT, read_rows, run_job
from support.models import build_tiny_model
from support.texts import generate_documents, write_jsonl
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from transformers import AutoTokenizer, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import distpack
from distpack import Collator, DistpackError, Loader, Masking, Objective, PackedDataset

pytestmark = pytest.mark.filterwarnings("ignore")

GLOBAL_BATCH_SIZE = 8  # two ranks, two accumulation steps and two rows
ARCHITECTURE = "Gemma 3"


def pack_to_row_count(records, output, row_count, **settings):
    """Pack the longest prefix of `records` that fills `row_count` rows."""
    count = 3 * row_count
    for _ in range(20):
        path = write_jsonl(output.with_suffix(".jsonl"), records[:count])
        run_job("pack", path, output, overwrite=True, **settings)
        if not (shortage := row_count - len(read_rows(output))):
            return
        count += shortage
    raise AssertionError(f"no prefix fills {row_count} rows")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, packed):
    """The recipes' inputs. For `Trainer`, an epoch is one step, so its row order is irrelevant."""
    directory, texts = (
        tmp_path_factory.mktemp("recipes"),
        generate_documents(400, seed=4, mean_words=6),
    )
    build_tiny_model(ARCHITECTURE).save_pretrained(directory / MODEL_NAME)
    (output := directory / "out").mkdir()
    settings = {"tokenizer": packed / "tokenizer", "seq_len": 160, "overflow": "drop"}
    chats = [{"messages": build_chat(*texts[i : i + 2])} for i in range(0, 200, 2)]
    pack_to_row_count(chats, output / "chat", GLOBAL_BATCH_SIZE, task="chat", **settings)
    pairs = [{"prompt": texts[i], "answers": texts[i + 1 : i + 3]} for i in range(100)]
    pack_to_row_count(
        pairs, output / "preference", GLOBAL_BATCH_SIZE, task="preference", **settings
    )
    # The last batch has one row, which leaves one rank with only padding.
    settings |= {"seq_len": 64, "shard_tokens": 1000}
    pack_to_row_count(texts, output / "text", 3 * GLOBAL_BATCH_SIZE + 1, **settings)
    return directory


def run_recipes(workspace, mode, *process_variables):
    python_path = os.pathsep.join(map(str, (ROOT, ROOT / "tests")))
    variables = {"PYTHONPATH": python_path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}
    command = [sys.executable, "-m", "loading.recipe_runner", mode]
    with ExitStack() as stack:
        processes = []
        for extra in process_variables:
            environment = os.environ | variables | extra
            processes.append(subprocess.Popen(command, cwd=workspace, env=environment))
            stack.callback(processes[-1].kill)
        for process in processes:
            assert process.wait(timeout=600) == 0
    return workspace


@pytest.fixture(scope="module")
def rank_results(workspace):
    common = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    ranks = [common | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    return run_recipes(workspace, "ranks", *ranks)


@pytest.fixture(scope="module")
def ray_results(workspace):
    return run_recipes(workspace, "ray", {})


def assert_steps_match_unpacked(steps, row_batches, compute_loss=unpacked.compute_causal_loss):
    model = build_tiny_model(ARCHITECTURE)
    parameters = sorted(model.parameters(), key=lambda parameter: parameter.ndim)
    for (weights, gradient), batch_rows in zip(steps, row_batches, strict=True):
        vector_to_parameters(weights, parameters)
        gradients = torch.autograd.grad(compute_loss(model, batch_rows), parameters)
        assert unpacked.compute_relative_error(gradient, parameters_to_vector(gradients)) < 1e-4
    assert not torch.equal(steps[0][0], steps[-1][0])


def list_global_batches(output):
    stored_rows = read_rows(output)
    views = Loader(output, GLOBAL_BATCH_SIZE)
    return [[stored_rows[i] for i in view.selection["row"] if i >= 0] for view in views]


@pytest.mark.parametrize("heading", TRAINER_RECIPES)
def test_trainer_recipe_matches_unpacked_training(rank_results, heading):
    steps = torch.load(rank_results / f"{heading}.pt")
    if "DPO" not in heading:
        assert_steps_match_unpacked(steps, [read_rows(rank_results / "out/chat")] * 3)
        return
    reference_model = build_tiny_model(ARCHITECTURE)
    assert_steps_match_unpacked(
        steps,
        [read_rows(rank_results / "out/preference")] * 3,
        lambda model, batch: unpacked.compute_preference_loss(model, reference_model, batch),
    )


def test_torchrun_recipe_matches_unpacked_training_across_a_restart(rank_results):
    before, after = (torch.load(rank_results / f"{name}.pt") for name in ("interrupted", "resumed"))
    assert len(before) == INTERRUPTED_STEP
    assert_steps_match_unpacked(before + after, list_global_batches(rank_results / "out/text"))
    assert (after[0][0] - before[-1][0]).abs().max() < 1e-3  # one AdamW step, not a new model
    assert not (rank_results / "finished.pt").exists()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "explicit ranks"])
def test_distributed_wrappers_give_the_single_process_gradient(rank_results, wrapper):
    model = build_tiny_model("Gemma 3")
    loss = unpacked.compute_preference_loss(
        model, None, read_rows(rank_results / "out/preference")[:3]
    )
    for rank in range(2):
        layout, gradient = torch.load(rank_results / f"wrapped{rank}.pt")[wrapper]
        assert layout == "mask"
        expected = unpacked.compute_gradient(model, loss)
        assert unpacked.compute_relative_error(gradient, expected) < 1e-4


def test_evaluation_on_two_ranks_counts_each_row_once(rank_results):
    stored_rows = read_rows(rank_results / "out/text")
    expected = unpacked.compute_causal_loss(build_tiny_model(ARCHITECTURE), stored_rows).item()
    for rank in range(2):
        assert torch.load(rank_results / f"evaluation{rank}.pt") == pytest.approx(expected, 1e-6)


def test_ray_train_recipe_matches_unpacked_training(ray_results):
    steps = torch.load(ray_results / "Ray Train.pt")
    assert_steps_match_unpacked(steps, list_global_batches(ray_results / "out/text"))


def test_ray_dataset_yields_the_stored_rows_and_their_losses(ray_results):
    actual_rows, losses = torch.load(ray_results / "Ray Data.pt")
    expected_rows, model = read_rows(ray_results / "out/text"), build_tiny_model(ARCHITECTURE)
    assert sorted(actual_rows, key=str) == sorted(expected_rows, key=str)
    expected = [unpacked.compute_causal_loss(model, [row]).item() for row in expected_rows]
    assert sorted(losses) == pytest.approx(sorted(expected), rel=1e-5)


@pytest.fixture
def arguments(tmp_path):
    """One SGD step, after which the weights have changed by exactly the gradient."""
    return {
        "output_dir": tmp_path,
        "use_cpu": True,
        "bf16": False,
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 1,
        "max_grad_norm": 0,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
    }


def assert_one_step_follows_gradient(trainer, expected_loss):
    expected = unpacked.compute_gradient(trainer.model, expected_loss)
    parameters = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    initial_weights = parameters_to_vector(parameters).detach()
    trainer.train()
    step = initial_weights - parameters_to_vector(parameters).detach()
    assert unpacked.compute_relative_error(step, expected) < 1e-4


@pytest.mark.parametrize("name", ["BLOOM", "Mamba", "Qwen3.5"])
@pytest.mark.parametrize("trainer_class", [Trainer, SFTTrainer])
def test_trainers_are_exact_on_models_that_need_padding(packed, arguments, name, trainer_class):
    model, output = build_tiny_model(name), packed / "chat"
    trainer = trainer_class(
        model,
        SFTConfig(**arguments) if trainer_class is SFTTrainer else TrainingArguments(**arguments),
        train_dataset=(
            PackedDataset(output)
            if trainer_class is Trainer
            else load_dataset(str(output), split="train")
        ),
        data_collator=Collator(model),
        processing_class=AutoTokenizer.from_pretrained(output),
    )
    assert_one_step_follows_gradient(
        trainer, unpacked.compute_causal_loss(model, read_rows(output)[:4])
    )


def test_packed_trainer_trains_masked_models(packed, arguments):
    model = build_tiny_model("ModernBERT")
    trainer = distpack.PackedTrainer(
        model,
        TrainingArguments(**arguments, seed=3, dataloader_num_workers=1),
        train_dataset=PackedDataset(packed / "bert"),
        masking=Masking(),
    )
    view = Loader(packed / "bert", 4, seed=3, shuffle=False, masking=Masking())[0]
    stored_rows = read_rows(packed / "bert")[:4]
    expected = unpacked.compute_masked_loss(model, stored_rows, view.token_ids, view.mask_labels)
    assert_one_step_follows_gradient(trainer, expected)


def test_packed_trainer_weights_replay_sources_and_evaluates(packed, arguments):
    model, output = build_tiny_model(), packed / "text"
    trainer = distpack.PackedTrainer(
        model,
        TrainingArguments(**arguments, per_device_eval_batch_size=3),
        train_dataset=PackedDataset(output),
        eval_dataset=PackedDataset(output, "validation"),
        objective=Objective(retention=0.1),
    )
    expected = unpacked.compute_causal_loss(model, read_rows(output, "validation"), (1, 0.1))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)
    expected = unpacked.compute_causal_loss(model, read_rows(output)[:4], (1, 0.1))
    assert_one_step_follows_gradient(trainer, expected)


def test_packed_trainer_takes_cached_scores_and_requires_a_reference(packed, arguments):
    model, reference_model, output = build_tiny_model(), build_tiny_model(seed=1), packed / "shared"
    options = {"train_dataset": load_dataset(str(output), split="train")}
    with pytest.raises(DistpackError, match="reference_model, reference_log_probs or reference_f"):
        distpack.PackedTrainer(model, TrainingArguments(**arguments), **options).train()
    options["reference_log_probs"] = distpack.compute_reference_log_probs(reference_model, output)
    trainer = distpack.PackedTrainer(model, TrainingArguments(**arguments), **options)
    expected = unpacked.compute_preference_loss(model, reference_model, read_rows(output)[:4])
    assert_one_step_follows_gradient(trainer, expected)


@pytest.mark.parametrize("variant", ["checkpointing", "prompt tuning"])
def test_packed_trainer_trains_preferences_without_dropout(packed, arguments, variant):
    model, reference_model = (build_tiny_model("GPT-2", seed, resid_pdrop=0.5) for seed in (0, 1))
    if variant == "prompt tuning":
        config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model = get_peft_model(model, config).eval()
    trainer = distpack.PackedTrainer(
        model,
        TrainingArguments(**arguments, activation_checkpointing=variant == "checkpointing"),
        train_dataset=PackedDataset(packed / "shared"),
        reference_model=reference_model,
    )
    stored_rows = read_rows(packed / "shared")[:4]
    expected = unpacked.compute_preference_loss(model, reference_model, stored_rows)
    assert_one_step_follows_gradient(trainer, expected)
    assert model.transformer.h[0].mlp.dropout.p == 0.5


def test_packed_trainer_refuses_options_that_would_have_no_effect(arguments):
    base_model = build_tiny_model()
    model = get_peft_model(base_model, LoraConfig())  # this adds the adapters to base_model too
    with pytest.raises(DistpackError, match="reference_model shares the trained parameter .*lora"):
        distpack.PackedTrainer(model, TrainingArguments(**arguments), reference_model=base_model)
    with pytest.raises(DistpackError, match="ignore label_smoothing_factor, compute_metrics"):
        distpack.PackedTrainer(
            args=TrainingArguments(**arguments, label_smoothing_factor=0.1),
            model_init=lambda: model,
            compute_metrics=dict,
        )


def train_with_collator(trainer_class, arguments, dataset, output):
    model, tokenizer = build_tiny_model(), AutoTokenizer.from_pretrained(output)
    trainer_class(model, arguments, Collator(model), dataset, processing_class=tokenizer).train()


def test_rows_that_a_trainer_has_damaged_are_refused(packed, arguments):
    output = packed / "chat"
    dataset = load_dataset(str(output), split="train")
    with pytest.raises(DistpackError, match="no seq_lengths .* remove_unused_columns=False"):
        train_with_collator(Trainer, TrainingArguments(**arguments), dataset, output)
    with pytest.raises(DistpackError, match="has 100 input_ids.* max_length=None"):
        train_with_collator(SFTTrainer, SFTConfig(**arguments, max_length=100), dataset, output)


@pytest.mark.parametrize("layout", ["shared", "duplicated"])
def test_preference_rows_cannot_be_trained_as_chat(packed, arguments, layout):
    output = packed / layout
    dataset = load_dataset(str(output), split="train")
    assert dataset.to_list() == read_rows(output)
    for trainer_class, config, train_dataset in [
        (Trainer, TrainingArguments(**arguments), PackedDataset(output)),
        (Trainer, TrainingArguments(**arguments), dataset),
        (SFTTrainer, SFTConfig(**arguments), dataset),  # removes branch_ids, keeps seq_lengths
    ]:
        with pytest.raises(DistpackError, match="preference rows"):
            train_with_collator(trainer_class, config, train_dataset, output)
    tokenizer = AutoTokenizer.from_pretrained(output)
    config = SFTConfig(**arguments, max_length=None, padding_free=True)
    with pytest.raises(RuntimeError, match="Expected dtype int"):
        SFTTrainer(build_tiny_model(), config, None, dataset, processing_class=tokenizer).train()
