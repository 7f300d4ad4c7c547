"""Compiles every kernel, by running small jobs that call them all in this process."""

import json
import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from distpack.driver.job import run_job
from distpack.driver.job_config import build_job_config
from distpack.kernels.cache import get_cache_directory

_COMMON_SETTINGS = {"vocab_size": 400, "seq_len": 64, "quiet": True, "runner": "local"}
_JOB_SETTINGS: list[dict[str, Any]] = [
    {"model": "bpe", "validation": 0.2},
    {"model": "bpe", "split": "gpt2", "strategy": "first-fit", "max_words": 100},
    {"model": "wordpiece", "strategy": "optimal"},
    {"model": "wordlevel", "dedup": "near", "decontaminate": "reference.txt"},
    {"model": "bpe", "fim_rate": 0.5},
    {"model": "bpe", "vocab_size": 260, "seq_len": 512},  # long sequences are read by reference
    {"model": "unigram"},
    {"model": "superbpe"},
    {"model": "parity-bpe"},
]


def compile_kernels() -> Path:
    """Compile the kernels, and return the directory in which they are cached."""
    with tempfile.TemporaryDirectory() as directory:
        texts: Iterable[str]
        texts = (" ".join(f"Wörd{n * k % 5003}" for k in range(n % 80)) for n in range(400))
        texts = chain(texts, (" ".join(map(str, range(count))) for count in (50, 51)))  # similar
        input_path = Path(directory, "text.jsonl")
        input_path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        for index, settings in enumerate(_JOB_SETTINGS):
            locations = {"inputs": input_path, "output": Path(directory, str(index))}
            if name := settings.get("decontaminate"):
                locations["decontaminate"] = Path(directory, name)
                locations["decontaminate"].write_text(" ".join(f"Wörd{k * 39}" for k in range(9)))
            if settings["model"] == "parity-bpe":
                source = {"path": locations.pop("inputs"), "parity_ratio": 1}
                settings = settings | {"sources": [source | {"name": name} for name in "ab"]}
            run_job(build_job_config("run", _COMMON_SETTINGS | settings | locations))
    return get_cache_directory()
