"""Measures peak memory and time on inputs of extreme shape, at two sizes a factor of 10 apart.

    python -m benchmarks.memory [--scale 0.1] [--tokenizer NAME] [SHAPE ...]

Each job runs on one worker thread, so its peak is that of one CPU. A refusal is reported as such.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from benchmarks.servers import DISTPACK_COMMAND, use_loopback_environment

_BLOCK_BYTES = 1_000_000


class Shape(NamedTuple):
    """`model` is trained; without one the input is packed. `megabytes` is the text size at 1x."""

    write_input: Callable[[Path, int], Path]
    megabytes: int
    model: str | None = None


def _iter_random_text(alphabet: str, byte_count: int, block_bytes: int) -> Iterator[bytes]:
    generator, characters = np.random.default_rng(0), np.frombuffer(alphabet.encode(), np.uint8)
    for offset in range(0, byte_count, block_bytes):
        yield generator.choice(characters, min(block_bytes, byte_count - offset)).tobytes()


def _iter_words(byte_count: int) -> Iterator[bytes]:
    """Yield text whose 50,000 words have Zipf frequencies."""
    generator = np.random.default_rng(0)
    words = b"".join(_iter_random_text("etaoinshrdlucm   ", 400_000, 400_000)).split()[:50_000]
    weights = 1 / np.arange(1, len(words) + 1)
    word_ids = generator.choice(len(words), _BLOCK_BYTES, p=weights / weights.sum())
    block = b" ".join(words[word_id] for word_id in word_ids)[:_BLOCK_BYTES]
    for offset in range(0, byte_count, _BLOCK_BYTES):
        yield block[: byte_count - offset]


def _write_document(alphabet: str | None, directory: Path, byte_count: int) -> Path:
    """Write one record: random characters of `alphabet`, or words if it is None."""
    blocks = (
        _iter_random_text(alphabet, byte_count, _BLOCK_BYTES)
        if alphabet
        else _iter_words(byte_count)
    )
    with (directory / "input.jsonl").open("wb") as file:
        file.write(b'{"text": "')
        file.writelines(blocks)
        file.write(b'"}\n')
    return Path(file.name)


def _write_dna_reads(directory: Path, byte_count: int) -> Path:
    with (directory / "input.jsonl").open("w") as file:
        for read in _iter_random_text("ACGT", byte_count, 10_000):
            print(json.dumps({"text": read.decode()}), file=file)
    return Path(file.name)


def _write_dictionary_parquet(directory: Path, byte_count: int) -> Path:
    """Write a file of under 10 kB whose rows all refer to one dictionary entry of 1 MB."""
    indices = np.zeros(max(byte_count // _BLOCK_BYTES, 1), np.int32)
    column = pa.DictionaryArray.from_arrays(indices, ["the " * (_BLOCK_BYTES // 4)])
    path = directory / "input.parquet"
    parquet.write_table(pa.table({"text": column}), path, compression="zstd", store_schema=False)
    return path


_write_letters = partial(_write_document, "abcdefghijklmnopqrstuvwxyz")
SHAPES = {
    "document": Shape(partial(_write_document, None), 100),
    "document-train": Shape(partial(_write_document, None), 100, "bpe"),
    "no-whitespace": Shape(_write_letters, 20),
    "no-whitespace-train": Shape(_write_letters, 20, "bpe"),
    "dictionary-parquet": Shape(_write_dictionary_parquet, 100),
    "one-character-bpe": Shape(partial(_write_document, "a"), 20, "bpe"),
    "one-character-unigram": Shape(partial(_write_document, "a"), 20, "unigram"),
    "dna-unigram": Shape(partial(_write_document, "ACGT"), 20, "unigram"),
    "dna-reads-unigram": Shape(_write_dna_reads, 20, "unigram"),
}


def measure_shape(shape: Shape, byte_count: int, tokenizer: str) -> tuple[float, float, str]:
    """Return the peak resident gigabytes, the seconds and the outcome of one job."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as log:
        input_path = shape.write_input(Path(directory), byte_count)
        output_directory = Path(directory, "out")
        arguments = ["pack", "--tokenizer", tokenizer, "--seq-len", "2048"]
        if shape.model:
            arguments = ["train", "--model", shape.model, "--vocab-size", "8000"]
        arguments += [input_path, "-o", output_directory, "--runner", "local", "--workers", "1"]
        start_time = time.perf_counter()
        with subprocess.Popen([*DISTPACK_COMMAND, *arguments], stdout=log, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        log.seek(0)
        outcome = "done"
        if status:
            outcome = f"exit {os.waitstatus_to_exitcode(status)}: {log.read().strip()[-150:]!r}"
        elif shape.model:
            size = (output_directory / "tokenizer.json").stat().st_size
            outcome = f"tokenizer.json has {size / 1e6:.2f} MB"
    return usage.ru_maxrss * 1024 / 1e9, seconds, outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", choices=SHAPES)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the 1x sizes")
    parser.add_argument("--factors", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    options = parser.parse_args()
    print("| Shape | Text, MB | Peak memory, GB | Seconds | Outcome |\n|---|---:|---:|---:|---|")
    for name in options.shapes or SHAPES:
        shape = SHAPES[name]
        measure_shape(shape, 10_000, options.tokenizer)  # compiles the kernels
        for factor in options.factors:
            megabytes = shape.megabytes * options.scale * factor
            gigabytes, seconds, outcome = measure_shape(
                shape, int(megabytes * 1e6), options.tokenizer
            )
            row = f"{name} | {megabytes:,g} | {gigabytes:.2f} | {seconds:.1f} | {outcome}"
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    with use_loopback_environment():
        main()
