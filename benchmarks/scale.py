"""Measures time and peak memory as the input grows tenfold, and with 50 million distinct words."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.measure import build_distpack_command, measure_command, replicate_corpus
from benchmarks.race import download_tokenizer
from benchmarks.servers import Cluster, use_loopback_environment

_WORDS_PER_FILE = 1_000_000


def write_random_corpus(
    directory: Path, line_count: int, words_per_line: int, lexicon_size: int | None
) -> Path:
    """Write lines of nine-character words. Without `lexicon_size`, all words are distinct."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    for first_word_index in range(0, line_count * words_per_line, _WORDS_PER_FILE):
        if lexicon_size:
            word_ids = rng.integers(lexicon_size, size=_WORDS_PER_FILE)
        else:
            word_ids = np.arange(_WORDS_PER_FILE) + first_word_index
        word_ids = word_ids * 31_415_926_537 % 26**9  # a bijection, so ids stay distinct
        characters = np.full((len(word_ids), 10), ord(" "), np.uint8)
        characters[:, 1:] = word_ids[:, None] // 26 ** np.arange(9) % 26 + ord("a")
        texts = characters.reshape(-1, 10 * words_per_line)
        prefixes, suffixes = (
            np.tile(np.frombuffer(affix, np.uint8), (len(texts), 1))
            for affix in (b'{"text": "', b'"}\n')
        )
        np.hstack([prefixes, texts, suffixes]).tofile(directory / f"{first_word_index:012}.jsonl")
    return directory


def main(code_corpus: Path, name_filter: str) -> None:
    pack_options = ("pack", "--tokenizer", download_tokenizer("GPT-2"), "--seq-len", 2048)
    train_options = ("train", "--vocab-size", 32_000, "--max-words", "3M")
    cases: dict[str, tuple[Callable[[Path], Path], tuple]] = {
        "code": (lambda _: code_corpus, pack_options),
        "code × 10": (lambda path: replicate_corpus(code_corpus, 10, path), pack_options),
        "5M lines": (lambda path: write_random_corpus(path, 5_000_000, 2, 10_000), pack_options),
        "50M lines": (lambda path: write_random_corpus(path, 50_000_000, 2, 10_000), pack_options),
        "50M words": (lambda path: write_random_corpus(path, 500_000, 100, None), train_options),
    }
    print("| Input | Seconds | Driver, GB | Largest worker, GB | Stages |")
    with Cluster(2) as cluster:
        for name, (build_corpus, (subcommand, *options)) in cases.items():
            if name_filter not in name:
                continue
            with tempfile.TemporaryDirectory() as scratch_directory:
                corpus = build_corpus(Path(scratch_directory, "input"))
                command = build_distpack_command(subcommand, corpus, *options)
                result = measure_command(command, cluster)
            print(
                f"| {name} | {result.total_seconds:.0f} | {result.driver_memory_gb:.2f} | "
                f"{result.worker_memory_gb:.2f} | {result.stage_seconds} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("code", type=Path, help="the directory of the code corpus")
    parser.add_argument("--only", default="", help="a substring that selects case names")
    arguments = parser.parse_args()
    with use_loopback_environment():
        main(arguments.code, arguments.only)
