"""Measures SuperBPE and parity-aware BPE: tokens saved, speed against `tokenizers`, and memory.

    python -m benchmarks.bpe_variants CORPORA [--tokenizers1 PYTHON] [--only NAME...]

CORPORA is the output directory of `benchmarks.corpora`, with prose, code and unseen. Times exclude
imports. Encoding is the encode stage of a pack job, which also writes the ids to disk. The parity
measurement fails if the two trainers' merges differ.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import peers
from benchmarks.measure import (
    OUTPUT_PLACEHOLDER,
    Command,
    Measurement,
    aggregate_measurements,
    build_distpack_command,
    measure_command,
)
from benchmarks.servers import DISTPACK_COMMAND

PEER_COMMAND = (sys.executable, "-m", "benchmarks.bpe_variant_peers")
TRAIN_OPTIONS = ("--vocab-size", peers.VOCAB_SIZE, "--runner", "local")
SUPERBPE_OPTIONS = (*TRAIN_OPTIONS, "--model", "superbpe", "--superword-sample", "100GB")
# The packages of the prose corpus that are in each language.
PACKAGES_BY_LANGUAGE = {
    "en": ("dict-gcide", "python3.11-doc", "postgresql-doc-15"),
    "de": ("manpages-de", "fortunes-de", "libreoffice-help-de"),
    "ru": ("manpages-ru", "fortunes-ru", "libreoffice-help-ru"),
    "ja": ("manpages-ja", "libreoffice-help-ja"),
    "zh": ("manpages-zh", "fortunes-zh", "libreoffice-help-zh-cn"),
    "el": ("libreoffice-help-el",),
}
PARITY_RATIOS = {"en": 1.0, "de": 1.2, "ru": 2.0, "ja": 1.3, "zh": 0.9, "el": 2.1}

type Row = tuple[str, str]


def iter_lines(corpus: Path) -> Iterator[bytes]:
    for path in sorted(corpus.iterdir()):
        with path.open("rb") as file:
            yield from file


def write_sample(lines: Iterator[bytes], megabytes: float, directory: Path) -> Path:
    """Write the next `megabytes` of `lines` to a file in `directory`, and return the directory."""
    directory.mkdir(parents=True)
    with (directory / "0.jsonl").open("wb") as file:
        while file.tell() < megabytes * 1e6 and (line := next(lines, None)):
            file.write(line)
    return directory


def measure_runs(command: Command, run_count: int) -> Measurement:
    return aggregate_measurements([measure_command(command) for _ in range(run_count)])


def format_comparison(ours: Measurement, peer: Measurement) -> str:
    seconds, peer_seconds = ours.work_seconds, peer.work_seconds
    return f"{seconds:.2f} s against {peer_seconds:.2f} s: {peer_seconds / seconds:.1f} times"


def train_tokenizer(corpus: Path, output_directory: Path, *options: object) -> Path:
    measure_command([*DISTPACK_COMMAND, "train", corpus, "-o", output_directory, *options])
    return output_directory / "tokenizer.json"


def count_tokens(corpus: Path, tokenizer_path: Path) -> int:
    from tokenizers import Tokenizer

    texts = list(peers.iter_texts(corpus))
    return sum(map(len, Tokenizer.from_file(str(tokenizer_path)).encode_batch_fast(texts)))


def measure_saving(options: argparse.Namespace, directory: Path) -> Iterator[Row]:
    for name in ("prose", "code", "unseen"):
        lines = iter_lines(options.corpora / name)
        training = write_sample(lines, options.megabytes, directory / name / "training")
        held_out = write_sample(lines, options.megabytes / 20, directory / name / "held-out")
        bpe_count, superbpe_count = (
            count_tokens(held_out, train_tokenizer(training, directory / name / model, *settings))
            for model, settings in (("bpe", TRAIN_OPTIONS), ("superbpe", SUPERBPE_OPTIONS))
        )
        saving = 1 - superbpe_count / bpe_count
        yield (
            f"SuperBPE's tokens on held-out {name}",
            f"{superbpe_count:,} against {bpe_count:,} of BPE: {saving:.1%} fewer",
        )


def measure_training(options: argparse.Namespace, directory: Path) -> Iterator[Row]:
    corpus = write_sample(iter_lines(options.corpora / "prose"), options.peer_megabytes, directory)
    with tempfile.TemporaryDirectory() as output_directory:
        tokenizer_path = train_tokenizer(corpus, Path(output_directory), *SUPERBPE_OPTIONS)
        peer = measure_command([*PEER_COMMAND, "train_phrase_bpe", corpus, tokenizer_path])
    ours = measure_runs(build_distpack_command("train", corpus, *SUPERBPE_OPTIONS), options.runs)
    yield f"SuperBPE training, {options.peer_megabytes:g} MB", format_comparison(ours, peer)


def measure_encoding(options: argparse.Namespace, directory: Path) -> Iterator[Row]:
    lines = iter_lines(options.corpora / "prose")
    training = write_sample(lines, options.megabytes, directory / "training")
    tokenizer_path = train_tokenizer(training, directory / "tokenizer", *SUPERBPE_OPTIONS)
    corpus = write_sample(lines, options.megabytes, directory / "held-out")
    pack_options = ("--tokenizer", tokenizer_path.parent, "--seq-len", peers.SEQ_LEN)
    ours = measure_runs(build_distpack_command("pack", corpus, *pack_options), options.runs)
    ours = ours._replace(work_seconds=ours.stage_seconds["encode"])
    peer = measure_command([*PEER_COMMAND, "encode_tokenizers", corpus, tokenizer_path])
    title = f"SuperBPE encoding, {options.megabytes:g} MB, against tokenizers"
    yield f"{title} 0.23", format_comparison(ours, peer)
    if options.tokenizers1:
        arguments = ["tokenizers1", corpus, OUTPUT_PLACEHOLDER, tokenizer_path]
        peer = measure_runs([options.tokenizers1, peers.__file__, *arguments], options.runs)
        yield f"{title} 1.x", format_comparison(ours, peer)


def measure_memory(options: argparse.Namespace, directory: Path) -> Iterator[Row]:
    """The increase from a small sample to a large one excludes the interpreter and the kernels."""
    for name in ("prose", "code"):
        peaks, sizes = [], (1, options.megabytes)
        for megabytes in sizes:
            lines = iter_lines(options.corpora / name)
            corpus = write_sample(lines, megabytes, directory / f"{name}-{megabytes}")
            command = build_distpack_command("train", corpus, *SUPERBPE_OPTIONS)
            peaks.append(measure_command(command).driver_memory_gb * 1000)
        increase = (peaks[1] - peaks[0]) / (sizes[1] - sizes[0])
        yield (
            f"SuperBPE's peak memory, {options.megabytes:g} MB of {name}",
            f"{peaks[1]:,.0f} MB, of which {increase:.1f} bytes for each sampled byte",
        )


def measure_parity(options: argparse.Namespace, directory: Path) -> Iterator[Row]:
    lines_by_package: dict[str, list[bytes]] = {}
    for line in iter_lines(options.corpora / "prose"):
        lines_by_package.setdefault(json.loads(line)["source"], []).append(line)
    sources, remaining_megabytes = [], options.megabytes
    for index, (language, packages) in enumerate(reversed(PACKAGES_BY_LANGUAGE.items())):
        lines = (line for package in packages for line in lines_by_package[package])
        megabytes = remaining_megabytes / (len(PACKAGES_BY_LANGUAGE) - index)
        corpus = write_sample(lines, megabytes, directory / language)
        remaining_megabytes -= (corpus / "0.jsonl").stat().st_size / 1e6
        source = {"name": language, "path": str(corpus), "parity_ratio": PARITY_RATIOS[language]}
        sources.append(source)
    job_path, output_directory = directory / "job.yaml", directory / "tokenizer"
    job_path.write_text(json.dumps({"sources": sources, "model": "parity-bpe"}))
    command = [*DISTPACK_COMMAND, "train", "--config", job_path, *TRAIN_OPTIONS, "-o"]
    measure_command([*command, output_directory])
    ours = measure_runs([*command, OUTPUT_PLACEHOLDER], options.runs)
    tokenizer_path = output_directory / "tokenizer.json"
    peer = measure_command([*PEER_COMMAND, "train_parity_bpe", job_path, tokenizer_path])
    title = f"Parity-aware BPE training, {options.megabytes - remaining_megabytes:.0f} MB"
    yield f"{title} in six languages", f"{format_comparison(ours, peer)}, with equal merges"


MEASUREMENTS = {
    "saving": measure_saving,
    "training": measure_training,
    "encoding": measure_encoding,
    "memory": measure_memory,
    "parity": measure_parity,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="the output directory of benchmarks.corpora")
    parser.add_argument("--tokenizers1", metavar="PYTHON", help="a Python with tokenizers 1.x")
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    parser.add_argument("--megabytes", type=float, default=100, help="input size (default: 100)")
    parser.add_argument(
        "--peer-megabytes", type=float, default=30, help="for SuperBPE training (default: 30)"
    )
    parser.add_argument("--runs", type=int, default=3, help="runs of fast commands (default: 3)")
    options = parser.parse_args()
    print("| Measurement | Result |\n|---|---|")
    for name in options.only:
        with tempfile.TemporaryDirectory() as directory:
            for title, result in MEASUREMENTS[name](options, Path(directory, name)):
                print(f"| {title} | {result} |", flush=True)


if __name__ == "__main__":
    main()
