"""Times each option of a training plan against the same job without it.

    python -m benchmarks.plan_options TEXT CODE CHATS --tokenizer TOKENIZER

The inputs are directories of JSON Lines files. The jobs are whole processes without a cache, and
alternate, so that a change in the machine's load affects all.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import OUTPUT_PLACEHOLDER, aggregate_measurements, measure_command
from benchmarks.servers import DISTPACK_COMMAND, use_loopback_environment

type Settings = dict[str, Any]


def write_sample(corpus: Path, path: Path, byte_count: float) -> str:
    """Copy the first records of `corpus` to `path`, and give each an id and a URL."""
    with path.open("w") as output:
        for input_path in sorted(corpus.iterdir()):
            with input_path.open() as lines:
                for index, line in enumerate(lines):
                    record = {"id": index, "url": f"https://example.org/{index}"} | json.loads(line)
                    byte_count -= output.write(json.dumps(record, ensure_ascii=False) + "\n")
                    if byte_count <= 0:
                        return str(path)
    return str(path)


def list_jobs(directory: Path, options: argparse.Namespace) -> dict[str, tuple[Settings, str]]:
    """Return the settings of each job, and the jobs without its option, joined by ` + `."""
    byte_count = options.megabytes * 1e6
    web, code, chats = (
        {"name": name, "path": write_sample(corpus, directory / f"{name}.jsonl", size)}
        for name, corpus, size in (
            ("web", options.text, byte_count / 2),
            ("code", options.code, byte_count / 2),
            ("chats", options.chats, byte_count / 20),
        )
    )
    chats |= {"task": "chat", "overflow": "drop"}
    overrides = {"task": "text", "input_format": "json", "overflow": "split"}
    budget = {"token_budget": int(byte_count / 10)}
    return {
        "text": ({"sources": [web, code]}, ""),
        "chats": ({"sources": [chats]}, ""),
        "budget": ({"sources": [web, code]} | budget, ""),
        "settings for each source": ({"sources": [web | overrides, code | overrides]}, "text"),
        "chats mixed with text": ({"sources": [web, code, chats]}, "text + chats"),
        "`epochs`": ({"sources": [web | {"epochs": 1}, code | {"epochs": 1}]}, "text"),
        "`--after`": ({"sources": [web, code], "after": f"{directory}/first"} | budget, "budget"),
        **{
            f"`{name}`": ({"sources": [web, code]} | settings, "text")
            for name, settings in {
                "--validation 100k": {"validation": "100k"},
                "--fim-rate 0.5": {"fim_rate": 0.5, "fim_tokens": options.fim_tokens},
                "--keep-fields id url": {"keep_fields": ["id", "url"]},
                "--format bin": {"format": "bin"},
                "--sequence-multiple 16": {"sequence_multiple": 16},
                "--bos": {"bos": options.bos},
            }.items()
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("text", "code", "chats"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bos", default="<|endoftext|>")
    parser.add_argument("--fim-tokens", nargs=3, default=["<reponame>", "<filename>", "<gh_stars>"])
    parser.add_argument("--megabytes", type=float, default=200)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    common = {"tokenizer": options.tokenizer, "seq_len": 2048, "runner": "local", "quiet": True}
    with use_loopback_environment(), tempfile.TemporaryDirectory() as directory:
        jobs, commands = list_jobs(Path(directory), options), {}
        for index, (name, (settings, _)) in enumerate(jobs.items()):
            job_path = Path(directory, f"{index}.yaml")
            job_path.write_text(json.dumps(common | settings))
            commands[name] = [*DISTPACK_COMMAND, "pack", "--config", str(job_path), "-o"]
        subprocess.run([*commands["budget"], f"{directory}/first"], check=True)
        runs = [
            [measure_command([*command, OUTPUT_PLACEHOLDER]) for command in commands.values()]
            for _ in range(options.runs)
        ]
    results = dict(zip(jobs, (aggregate_measurements(list(items)) for items in zip(*runs))))
    print("| Option | Seconds | Without it | Ratio |\n|---|---:|---:|---:|")
    for name, (_, baseline) in jobs.items():
        if baseline:
            first, *others = (results[item] for item in baseline.split(" + "))
            # A second baseline job counts without its start-up time.
            base_seconds = first.total_seconds + sum(other.work_seconds for other in others)
            seconds = results[name].total_seconds
            print(f"| {name} | {seconds:.2f} | {base_seconds:.2f} | {seconds / base_seconds:.2f} |")


if __name__ == "__main__":
    main()
