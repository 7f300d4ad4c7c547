"""Times each reader on large and on tiny files, each shard writer, and the loader against TRL's."""

import argparse
import json
import tempfile
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import distpack
from benchmarks import peers
from benchmarks.formats import WRITERS
from benchmarks.fuzz import read_texts
from benchmarks.race import download_tokenizer
from benchmarks.servers import use_loopback_environment

TINY_FILE_COUNT = 10_000


def _measure_read_seconds(directory: Path) -> float:
    start_time = time.perf_counter()
    read_texts(directory)
    return time.perf_counter() - start_time


def benchmark_readers(texts: list[str], scratch_directory: Path) -> None:
    size_mb = sum(len(text.encode()) for text in texts) / 1e6
    serializers = WRITERS | {"txt": lambda file_texts: "".join(file_texts).encode()}
    print(f"| Format | 2 files of {size_mb / 2:.0f} MB, MB/s | {len(texts):,} files, files/s |")
    for suffix, serialize in serializers.items():
        large_directory = scratch_directory / f"large-{suffix}"
        tiny_directory = scratch_directory / f"tiny-{suffix}"
        for directory, texts_by_file in (
            (large_directory, [texts[::2], texts[1::2]]),
            (tiny_directory, [[text[:500]] for text in texts]),
        ):
            directory.mkdir()
            for file_index, file_texts in enumerate(texts_by_file):
                (directory / f"{file_index}.{suffix}").write_bytes(serialize(file_texts))
        mb_per_second = size_mb / _measure_read_seconds(large_directory)
        files_per_second = len(texts) / _measure_read_seconds(tiny_directory)
        print(f"| {suffix} | {mb_per_second:,.0f} | {files_per_second:,.0f} |", flush=True)


def benchmark_writers(scratch_directory: Path) -> None:
    """Pack the JSON Lines inputs that `benchmark_readers` wrote, on one thread."""
    print("| Format | Input | Million tokens/s |")
    for output_format in ("arrow", "parquet", "megatron"):
        for input_name in ("large-jsonl", "tiny-jsonl"):
            result = distpack.pack(
                scratch_directory / input_name,
                scratch_directory / f"{input_name}.{output_format}",
                format=output_format,
                tokenizer=download_tokenizer("GPT-2"),
                seq_len=2048,
                quiet=True,
                runner="local",
                workers=1,
            )
            stage_seconds = json.loads(Path(result.output, "run.json").read_text())["seconds"]
            write_seconds = stage_seconds["pack"] + stage_seconds.get("scatter", 0)
            throughput = result.stats.tokens / write_seconds / 1e6
            print(f"| {output_format} | {input_name} | {throughput:.0f} |", flush=True)


def _measure_throughput(batches: Iterable[Any]) -> float:
    """Return millions of tokens per second over the first 500 `batches`."""
    start_time = time.perf_counter()
    token_count = sum(batch["input_ids"].numel() for batch in islice(batches, 500))
    return token_count / (time.perf_counter() - start_time) / 1e6


def benchmark_loaders(output_directory: Path) -> None:
    from datasets import load_dataset
    from torch.utils.data import DataLoader
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    dataset = load_dataset(str(output_directory), split="train")
    dataset = dataset.select_columns(["input_ids", "seq_lengths"])
    trl_collator = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    throughputs = []
    for _ in range(3):
        loader = distpack.Loader(output_directory, 8, collate=distpack.Collator("cu_seqlens"))
        trl_loader = DataLoader(dataset, 8, shuffle=True, collate_fn=trl_collator)
        throughputs.append((_measure_throughput(loader), _measure_throughput(trl_loader)))
    distpack_throughput, trl_throughput = map(median, zip(*throughputs))
    print(
        f"Loader: {distpack_throughput:.1f} million tokens/s; datasets with TRL: "
        f"{trl_throughput:.1f}; {distpack_throughput / trl_throughput:.1f}×"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a directory of JSON Lines files")
    corpus = parser.parse_args().corpus
    with use_loopback_environment(), tempfile.TemporaryDirectory() as scratch:
        benchmark_readers(list(islice(peers.iter_texts(corpus), TINY_FILE_COUNT)), Path(scratch))
        benchmark_writers(Path(scratch))
        benchmark_loaders(Path(scratch, "large-jsonl.arrow"))
