import os

import pytest
from support.jobs import load_backend_tokenizer
from tokenizers import pre_tokenizers

from distpack.driver import runner_selection
from distpack.driver.job_config import build_job_config
from distpack.driver.validation import validate_job
from distpack.runtime.local_runner import LocalRunner


@pytest.fixture
def select_runner(tmp_path, tokenizer, monkeypatch):
    """Return the name of the runner for a sparse input file of a given size."""
    monkeypatch.setattr(runner_selection, "connect_to_ray", lambda _: "ray")
    monkeypatch.setattr(runner_selection, "LocalRunner", lambda _: "local")
    (tmp_path / "template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")

    def select(megabytes, cpu_count, **settings):
        path = tmp_path / "input.jsonl"
        path.write_text('{"text": "a"}\n' * 100_000)
        os.truncate(path, megabytes * 10**6)
        monkeypatch.setattr(runner_selection, "get_local_cpu_count", lambda _: cpu_count)
        if settings.get("task") == "chat":
            settings["chat_template"] = tmp_path / "template.jinja"
        defaults = {
            "inputs": path,
            "output": tmp_path / "out",
            "tokenizer": tokenizer,
            "seq_len": 8,
        }
        return runner_selection.open_runner(
            validate_job(build_job_config("pack", defaults | settings))
        )

    return select


@pytest.mark.parametrize(
    ("task", "megabytes", "cpu_count", "expected_runner"),
    [
        ("text", 2, 64, "local"),
        ("text", 20_000, 2, "local"),
        ("text", 20_000, 16, "ray"),
        ("chat", 50, 16, "local"),
        ("chat", 1000, 2, "ray"),
        ("chat", 1000, 1, "local"),
    ],
)
def test_auto_starts_ray_only_if_the_gil_costs_more(
    select_runner, task, megabytes, cpu_count, expected_runner
):
    assert select_runner(megabytes, cpu_count, task=task) == expected_runner


def test_auto_starts_ray_sooner_for_the_fallback_encoder(select_runner, tokenizer, tmp_path):
    backend_tokenizer = load_backend_tokenizer(tokenizer)
    backend_tokenizer.pre_tokenizer = pre_tokenizers.UnicodeScripts()
    backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert select_runner(300, 2) == "local"
    assert select_runner(300, 2, tokenizer=tmp_path, eos="<|endoftext|>") == "ray"


def test_named_cluster_selects_ray_unless_the_runner_is_local(select_runner, monkeypatch):
    assert select_runner(2, 2, runner="ray") == "ray"
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    assert select_runner(2, 2) == "ray"
    assert select_runner(2, 2, runner="local") == "local"


def test_workers_only_caps_the_cpu_count():
    assert LocalRunner(1).get_cpu_count() == 1
    assert LocalRunner(10_000).get_cpu_count() == LocalRunner().get_cpu_count() <= os.cpu_count()
