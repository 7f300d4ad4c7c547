import subprocess
import sys

import pytest
from support.jobs import run_job
from support.texts import write_jsonl

from distpack.cli import main


def list_imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "distpack", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stdout, {line.rpartition("| ")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("run IN -o OUT --vocab-size 500", "--seq-len"),
        ("run IN -o OUT --vocab-size 500 --seq-len 0", "Invalid seq_len='0' (--seq-len)"),
        ("train IN -o OUT --vocab-size 500 --max-words _", "Invalid max_words='_'"),
        ("train IN -o OUT --vocab-size 100", "smaller than the 257"),
        ("train nowhere -o OUT --vocab-size 500", "no file at"),
        ("pack IN -o OUT --seq-len 8 --tokenizer no/such.json", "no tokenizer.json"),
        (
            "pack IN -o OUT --seq-len 8 --tokenizer TOKENIZER --task chat --chat-template BROKEN",
            "template",
        ),
        ("pack IN -o OUT --seq-len 8 --tokenizer TOKENIZER --eos END", "not a token"),
        ("pack IN -o OUT --seq-len 8 --tokenizer TOKENIZER --text-field txt", "are 'text'"),
        ("run IN -o OUT --config TYPO", "Did you mean 'seq_len'"),
        ("inspect OUT", "no manifest.json"),
    ],
)
def test_invalid_settings_are_reported_before_the_runner_starts(
    tmp_path, corpus, tokenizer, capsys, monkeypatch, arguments, expected_message
):
    monkeypatch.setattr("distpack.driver.job.open_runner", None)
    (tmp_path / "job.yaml").write_text("seq_length: 8")
    paths = {"IN": corpus, "OUT": tmp_path / "out", "TOKENIZER": tokenizer}
    (tmp_path / "broken.jinja").write_text("{% for %}")
    paths |= {"TYPO": tmp_path / "job.yaml", "BROKEN": tmp_path / "broken.jinja"}
    assert main([str(paths.get(word, word)) for word in arguments.split()]) == 1
    assert expected_message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_help_lists_groups_and_source_keys_without_importing_ray_or_numba():
    help_text, modules = list_imported_modules("run", "--help")
    assert "--validation AMOUNT" in help_text and "\n  replay " in help_text
    assert help_text.index("chat and preference tasks:") < help_text.index("--chat-template")
    assert "distpack.config" in modules and not {"ray", "numba"} & modules


def test_small_job_runs_on_threads_without_importing_ray(tmp_path, corpus):
    summary, modules = list_imported_modules(
        "run", corpus, "-o", tmp_path, "--vocab-size", 300, "--seq-len", 64, "--workers", 1
    )
    assert "on the local runner with 1 CPU:" in summary
    assert "numba" in modules and "ray" not in modules


def test_corpus_text_is_escaped_in_the_terminal_and_the_report(tmp_path, tokenizer, capsys):
    source = write_jsonl(tmp_path / "<b>.jsonl", ["<script>{{ 7*7 }}</script>\x1b[2J"])
    run_job("pack", source, tmp_path / "out", tokenizer=tokenizer, seq_len=64)
    assert main(["inspect", str(tmp_path / "out")]) == main(["verify", str(tmp_path / "out")]) == 0
    assert "⟦<script>{{ 7*7 }}</script>\\x1b[2J<|endoftext|>⟧" in capsys.readouterr().out
    report = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;.jsonl" in report and ">&lt;</span>" in report and "><</span>" not in report
