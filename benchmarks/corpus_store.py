"""Derives the inputs of a race from the built corpora: samples, chats, copies and other formats."""

import json
import random
from collections.abc import Iterator
from compression import zstd
from itertools import cycle
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from benchmarks import peers
from benchmarks.measure import replicate_corpus

_SAMPLE_BYTES = {"1mb": 1e6, "prose100": 1e8, "chats": 1e8, "long chats": 1e8, "preferences": 1e8}
_TURN_COUNT_RANGES = {"chats": (1, 3), "long chats": (500, 500)}  # assistant turns per chat
_PARQUET_ROW_GROUP_ROWS = 1000  # as in FineWeb


def _iter_sample_records(name: str, texts: Iterator[str]) -> Iterator[object]:
    rng = random.Random(0)

    def build_messages(*roles: str) -> list[dict[str, str]]:
        return [{"role": role, "content": next(texts)[: rng.randint(40, 900)]} for role in roles]

    for text in texts:
        if name in _TURN_COUNT_RANGES:
            roles = ["user", "assistant"] * rng.randint(*_TURN_COUNT_RANGES[name])
            yield {"messages": build_messages(*roles)}
        elif name == "preferences":
            roles_by_field = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
            yield {field: build_messages(role) for field, role in roles_by_field.items()}
        else:
            yield {"text": text}


def _write_sample(name: str, prose_directory: Path, output_directory: Path) -> None:
    with open(output_directory / "0.jsonl", "wb") as file:
        for record in _iter_sample_records(name, cycle(peers.iter_texts(prose_directory))):
            file.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")
            if file.tell() > _SAMPLE_BYTES[name]:
                return


def _convert_corpus(corpus: Path, format_name: str, output_directory: Path) -> None:
    if format_name == "plain":
        with open(output_directory / "0.txt", "w") as file:
            file.writelines(text + "\n" for text in peers.iter_texts(corpus))
        return
    for path in corpus.iterdir():
        if format_name == "zst":
            (output_directory / f"{path.name}.zst").write_bytes(zstd.compress(path.read_bytes()))
        else:
            parquet.write_table(
                pa.Table.from_pylist(list(map(json.loads, path.read_bytes().splitlines()))),
                output_directory / f"{path.stem}.parquet",
                row_group_size=_PARQUET_ROW_GROUP_ROWS,
            )


class CorpusStore:
    """The corpora in `corpora_directory`, and derived corpora, generated on first use."""

    def __init__(self, corpora_directory: Path, scratch_directory: Path) -> None:
        self._corpora_directory, self.scratch_directory = corpora_directory, scratch_directory

    def get_directory(self, name: str) -> Path:
        """`name` may end in " × N" (N copies), " zst", " parquet" or " plain" (without JSON)."""
        directory = self.scratch_directory / name
        for candidate in (self._corpora_directory / name, directory):
            if candidate.exists():
                return candidate
        if " × " in name:
            base_name, copy_count = name.split(" × ")
            return replicate_corpus(self.get_directory(base_name), int(copy_count), directory)
        base_name, _, format_name = name.rpartition(" ")
        if name not in _SAMPLE_BYTES and format_name not in ("plain", "zst", "parquet"):
            raise FileNotFoundError(
                f"{self._corpora_directory} has no corpus {name!r}. Build it with "
                "benchmarks.corpora, or exclude its races with --only."
            )
        directory.mkdir()
        if name in _SAMPLE_BYTES:
            _write_sample(name, self.get_directory("prose"), directory)
        else:
            _convert_corpus(self.get_directory(base_name), format_name, directory)
        return directory
