"""Measures deduplication and decontamination, beside Daft, datatrove and decontaminate.

    python -m benchmarks.curation recall --peers PYTHON [--pairs 2000]
    python -m benchmarks.curation speed --peers PYTHON --corpus DIRECTORY [--runs 3]
    python -m benchmarks.curation memory [--dedup near] [--millions 5 50] [--copies]

`PYTHON` is the interpreter of an environment that has daft, datatrove, spacy, orjson and
decontaminate. The corpus is a directory of JSON Lines files.
"""

import argparse
import json
import random
import string
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from benchmarks.measure import (
    OUTPUT_PLACEHOLDER,
    Measurement,
    aggregate_measurements,
    build_distpack_command,
    measure_command,
)
from benchmarks.servers import DISTPACK_COMMAND, use_loopback_environment

_PEER_PROGRAM = Path(__file__).with_name("curation_peers.py")
# A job needs a command, and this one adds little to the curation stages.
_JOB_OPTIONS = ("--vocab-size", 300, "--train-sample", "100KB", "--runner", "local", "--quiet")
_SHIFTS = {0.9: 12, 0.8: 25, 0.7: 41, 0.5: 76}  # in words, between two windows of 228 5-grams
_DOCUMENT_WORDS = 232
_REFERENCE_COUNT = 10_000
_FILE_DOCUMENTS = 100_000


def _write_records(path: Path, records: Iterable[dict[str, object]]) -> Path:
    path.parent.mkdir()
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path.parent


def _generate_words(generator: random.Random) -> list[str]:
    """Return words without digits, which datatrove would all replace with 0."""
    return ["".join(generator.choices(string.ascii_lowercase, k=6)) for _ in range(50_000)]


def measure_recall(arguments: argparse.Namespace, directory: Path) -> None:
    generator = random.Random(0)
    vocabulary, texts = _generate_words(generator), []
    for shift in _SHIFTS.values():
        for _ in range(arguments.pairs):
            words = generator.choices(vocabulary, k=_DOCUMENT_WORDS + shift)
            texts += [" ".join(words[:_DOCUMENT_WORDS]), " ".join(words[shift:])]
    records = ({"id": str(index), "text": text} for index, text in enumerate(texts))
    corpus = _write_records(directory / "input/0.jsonl", records)
    for command in (
        [
            *DISTPACK_COMMAND,
            "train",
            corpus,
            "-o",
            directory / "out",
            "--dedup=near",
            *_JOB_OPTIONS,
        ],
        [arguments.peers, _PEER_PROGRAM, "datatrove", corpus, directory],
    ):
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    peer_lines = (directory / "removed/00000.jsonl").read_text().splitlines()
    counts = [
        Counter(index // (2 * arguments.pairs) for index in indices)
        for indices in (
            parquet.read_table(directory / "out/removed.parquet")["record"].to_pylist(),
            [int(json.loads(line)["id"]) for line in peer_lines],
        )
    ]
    print(f"| Jaccard similarity of {arguments.pairs:,} pairs | distpack | datatrove |")
    print("|---:|---:|---:|")
    for index, similarity in enumerate(_SHIFTS):
        cells = (f"{count[index] / arguments.pairs:.2%}" for count in counts)
        print(f"| {similarity} | {' | '.join(cells)} |")


def _iter_references(corpus: Path) -> Iterator[dict[str, object]]:
    """Yield questions of 40 words, of which one in a hundred is a passage of the corpus."""
    generator = random.Random(0)
    with min(corpus.iterdir()).open() as lines:
        texts = [json.loads(line)["text"] for line in islice(lines, 3000)]
    documents = [words for text in texts if len(words := text.split()) > 80]
    for index in range(_REFERENCE_COUNT):
        words = generator.choice(documents)
        start = generator.randrange(len(words) - 40)
        words = words[start : start + 40]
        if index % 100:
            words = [generator.choice(generator.choice(documents)) for _ in words]
        fields = {"eval_key": "benchmark", "eval_instance_index": index, "split": "test"}
        yield {**fields, "question": " ".join(words), "doc_id": index, "fingerprint": str(index)}


def _sum_stages(measurement: Measurement, *names: str) -> float:
    return sum(measurement.stage_seconds.get(name, 0) for name in names)


def measure_speed(arguments: argparse.Namespace, directory: Path) -> None:
    corpus = arguments.corpus.resolve()
    references = _write_records(directory / "references/0.jsonl", _iter_references(corpus))
    megabytes = sum(path.stat().st_size for path in corpus.iterdir()) / 1e6
    print(f"| Seconds for {megabytes:,.0f} MB | distpack | Peer | Its seconds | Ratio |")
    print("|---|---:|---|---:|---:|")
    for title, option, stages, peer, *peer_arguments in (
        ("Files to MinHash signatures", "--dedup=near", ("scan",), "daft"),
        (
            f"Decontamination against {_REFERENCE_COUNT:,} references",
            f"--decontaminate={references}",
            ("references", "scan", "remove"),
            "decontaminate",
            references,
        ),
    ):
        commands = (
            build_distpack_command("train", corpus, option, *_JOB_OPTIONS),
            [arguments.peers, _PEER_PROGRAM, peer, corpus, OUTPUT_PLACEHOLDER, *peer_arguments],
        )
        measure_command(commands[0])  # it fills the kernel cache and the page cache
        runs = [list(map(measure_command, commands)) for _ in range(arguments.runs)]
        own, other = (aggregate_measurements(list(items)) for items in zip(*runs))
        seconds = _sum_stages(own, *stages)
        ratio = other.work_seconds / seconds
        print(f"| {title} | {seconds:.2f} | {peer} | {other.work_seconds:.2f} | {ratio:.1f} |")


def _write_documents(directory: Path, file_indices: range, has_copies: bool) -> None:
    """Write documents of 32 words or more. One in ten is an exact copy, and one a near copy.

    With `has_copies`, they are all near copies of one document instead.
    """
    for file_index in file_indices:
        generator = np.random.default_rng(file_index)
        words = np.full((_FILE_DOCUMENTS, 64 if has_copies else 32, 3), ord(" "), np.uint8)
        words[..., :2] = generator.integers(ord("a"), ord("z") + 1, (*words.shape[:2], 2), np.uint8)
        if has_copies:
            words[:, :-3, :2] = np.random.default_rng(0).integers(97, 123, (61, 2), np.uint8)
        else:
            words[1::10], words[2::10, 1:] = words[::10], words[::10, 1:]
        offsets = np.arange(_FILE_DOCUMENTS + 1, dtype=np.int32) * words[0].size
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(words)]
        table = pa.table({"text": pa.Array.from_buffers(pa.string(), _FILE_DOCUMENTS, buffers)})
        path = directory / f"{file_index:05}.parquet"
        parquet.write_table(table, path, compression="none", use_dictionary=False)


def measure_memory(arguments: argparse.Namespace, directory: Path) -> None:
    print(f"| Documents, `--dedup {arguments.dedup}` | Peak GB, all threads | Curation seconds |")
    print("|---:|---:|---:|")
    written_count = 0
    for millions in sorted(arguments.millions):
        file_count = round(millions * 1e6 / _FILE_DOCUMENTS)
        _write_documents(directory, range(written_count, file_count), arguments.copies)
        written_count = file_count
        options = "--dedup", arguments.dedup, "--workers", arguments.workers, *_JOB_OPTIONS
        result = measure_command(build_distpack_command("train", directory, *options))
        seconds = _sum_stages(result, "scan", "dedup", "remove")
        cells = f"{file_count * _FILE_DOCUMENTS:,} | {result.driver_memory_gb:.2f} | {seconds:.1f}"
        print(f"| {cells} |", flush=True)


def main() -> None:
    measurements = {"recall": measure_recall, "speed": measure_speed, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--peers", default=sys.executable)
    parser.add_argument("--pairs", type=int, default=2000)
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--dedup", choices=("exact", "near"), default="near")
    parser.add_argument("--millions", type=float, nargs="+", default=[5, 50])
    parser.add_argument("--copies", action="store_true")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with use_loopback_environment(), tempfile.TemporaryDirectory() as directory:
        measurements[arguments.measurement](arguments, Path(directory))


if __name__ == "__main__":
    main()
