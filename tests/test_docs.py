"""Runs the commands and code of the docs and of the dataset card."""

import ast
import logging
import math
import re
import shlex

import pytest
import torch
from datasets import load_dataset
from support.jobs import ROOT, SMOL, read_rows, run_job
from support.models import build_tiny_model

from distpack.cli import main

RECIPES_PAGE = ROOT / "docs/recipes.md"
TRAINERS_PAGE = ROOT / "docs/trainers.md"  # loading/test_trainers.py runs its programs on two ranks


def read_code_blocks(path):
    """Return the language and code of each fenced block, in page order."""
    return re.findall(r"^```(\w*)\n(.*?)^```", path.read_text("utf-8"), re.S | re.M)


def read_code(path, language):
    return [code for block_language, code in read_code_blocks(path) if block_language == language]


def parse_distpack_commands(script):
    """Return the arguments of each `distpack` command that needs no remote storage."""
    commands = re.split(r"\n|&&", script.replace("\\\n", " "))
    return [
        shlex.split(match[1], comments=True)
        for command in commands
        if (match := re.match(r"\s*(?:uv run )?distpack (.*)", command)) and "://" not in command
    ]


def run_distpack_commands(script):
    for arguments in parse_distpack_commands(script):
        assert main(arguments) == 0, arguments


def has_examples(page):
    return read_code(page, "python") or any(map(parse_distpack_commands, read_code(page, "sh")))


EXAMPLE_PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page not in (RECIPES_PAGE, TRAINERS_PAGE) and has_examples(page)
]


@pytest.fixture(autouse=True)
def use_checkout_directory(tmp_path, monkeypatch, caplog):
    (tmp_path / "jobs").symlink_to(ROOT / "jobs")
    monkeypatch.chdir(tmp_path)
    with caplog.at_level(logging.NOTSET, "distpack"):  # restores the level that an example sets
        yield


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.stem)
def test_page_examples_run_in_order(page):
    namespace = {}
    for language, code in read_code_blocks(page):
        if language == "python":
            exec(code, namespace)
        elif language == "sh":
            run_distpack_commands(code)


def test_trainers_page_commands_run():
    run_distpack_commands(read_code(TRAINERS_PAGE, "sh")[0])


def test_api_reference_lists_every_export():
    stub = ast.parse((ROOT / "distpack/__init__.pyi").read_text("utf-8"))
    exported_names = {
        node.asname or node.name for node in ast.walk(stub) if type(node) is ast.alias
    }
    exported_names |= {node.target.id for node in stub.body if type(node) is ast.AnnAssign}
    documented_names = re.findall(r"^\| `(\w+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert "run" in exported_names
    assert exported_names - set(documented_names) == set()


@pytest.mark.parametrize("recipe_index", range(3))
def test_recipe_runs(recipe_index, capsys):
    run_distpack_commands(read_code(RECIPES_PAGE, "sh")[recipe_index])
    capsys.readouterr()
    exec(read_code(RECIPES_PAGE, "python")[recipe_index], namespace := {})
    stdout = capsys.readouterr().out
    if recipe_index == 0:
        assert "--train-data-path 0.6 /" in stdout
    else:
        losses = list(map(float, stdout.split()))
        assert len(losses) >= 2 and all(0 < loss < 10 for loss in losses)
        trained_model = namespace["model"]
        initial_model = type(trained_model).from_pretrained(SMOL, dtype=torch.float32)
        assert not torch.equal(initial_model.lm_head.weight, trained_model.lm_head.weight)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("task", "input_name"), [("chat", "chats.jsonl"), ("text", "text")])
def test_dataset_card_example_gives_trl_every_token_and_isolates_sequences(
    tmp_path, task, input_name
):
    output_directory = tmp_path / "out"
    settings = {"tokenizer": SMOL, "task": task, "seq_len": 1100}
    run_job("pack", f"jobs/sample/{input_name}", output_directory, **settings)
    model, forward_calls = build_tiny_model(vocab_size=49152), []

    def record_forward_call(module, args, kwargs, output):
        if module.training:  # not the collator's probe
            forward_calls.append((kwargs["input_ids"], output[0].detach()))

    hook = model.model.register_forward_hook(record_forward_call, with_kwargs=True)
    arguments = {"output_dir": "trl", "use_cpu": True, "bf16": False, "learning_rate": 0}
    arguments |= {"num_train_epochs": 1, "per_device_train_batch_size": 1, "save_strategy": "no"}
    (code,) = read_code(output_directory / "README.md", "python")
    exec(code, {"MODEL": model, "OUT": str(output_directory), "TRAINING_ARGUMENTS": arguments})
    hook.remove()

    rows = read_rows(output_directory)
    lengths_by_row = {tuple(row["input_ids"]): row["seq_lengths"] for row in rows}
    assert sorted(tuple(ids[0].tolist()) for ids, _ in forward_calls) == sorted(lengths_by_row)
    for row_ids, hidden_states in forward_calls:
        lengths = lengths_by_row[tuple(row_ids[0].tolist())]
        for ids, actual in zip(row_ids.split(lengths, 1), hidden_states.split(lengths, 1)):
            torch.testing.assert_close(actual, model.model(ids)[0], rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_preference_dataset_card_example_starts_at_the_dpo_loss_of_equal_models(tmp_path):
    output_directory = tmp_path / "out"
    settings = {"tokenizer": SMOL, "task": "preference", "seq_len": 160, "format": "parquet"}
    run_job("pack", "jobs/sample/preferences.jsonl", output_directory, **settings)
    arguments = {"output_dir": "dpo", "use_cpu": True, "max_steps": 1, "save_strategy": "no"}
    namespace = {"MODEL": build_tiny_model(vocab_size=49152), "OUT": str(output_directory)}
    (code,) = read_code(output_directory / "README.md", "python")
    exec(code, namespace := namespace | {"TRAINING_ARGUMENTS": arguments})
    assert namespace["trainer"].state.log_history[-1]["train_loss"] == pytest.approx(math.log(2))
    features = load_dataset(str(output_directory), split="train").features
    assert features["labels"].feature.dtype == "float32"
