"""Plans rows for published length histograms, and times the planners."""

import argparse
import json
import time
from pathlib import Path

import numpy as np

from distpack import plan_rows
from distpack.packing.best_fit import LengthHistogram
from distpack.packing.plan import build_plan

# (strategy, max_sequences)
CONFIGURATIONS = [("best-fit", None), ("auto", None), ("optimal", None), ("optimal", 3)]


def benchmark_histogram(name: str, counts: list[int]) -> None:
    seq_len = len(counts)
    lengths = np.random.default_rng(0).permutation(np.repeat(np.arange(1, seq_len + 1), counts))
    for strategy, max_sequences in CONFIGURATIONS:
        start_time = time.perf_counter()
        row_indices = plan_rows(lengths, seq_len, strategy=strategy, max_sequences=max_sequences)
        seconds = time.perf_counter() - start_time
        sequence_counts = np.bincount(row_indices)
        assert np.bincount(row_indices, lengths).max() <= seq_len
        assert 0 < sequence_counts.min() <= sequence_counts.max() <= (max_sequences or seq_len)
        plan = build_plan(LengthHistogram.from_lengths(lengths), seq_len, strategy, max_sequences)
        print(
            f"{name}, {strategy}, max_sequences={max_sequences}: {len(sequence_counts):,} rows, "
            f"{plan.lower_bound}, {seconds:.2f} s"
        )


def benchmark_billion_documents(seq_len: int) -> None:
    samples = np.random.default_rng(0).lognormal(np.log(seq_len / 4), 1, 1_000_000)
    lengths, counts = LengthHistogram.from_lengths(samples.astype(int) % seq_len + 1)
    for strategy in ("best-fit", "optimal"):
        start_time = time.perf_counter()
        plan = build_plan(LengthHistogram(lengths, counts * 1000), seq_len, strategy, None)
        print(
            f"a billion documents, seq_len={seq_len}, {strategy}: "
            f"{plan.row_count / plan.lower_bound.row_count - 1:.4%} above the lower bound, "
            f"{time.perf_counter() - start_time:.2f} s"
        )


def main(histograms_path: Path) -> None:
    plan_rows([3, 3, 4, 5, 5], 8, strategy="optimal")  # loads the kernels before any timing
    for name, counts in json.loads(histograms_path.read_text())["counts"].items():
        benchmark_histogram(name, counts)
    for seq_len in (2048, 1 << 20):
        benchmark_billion_documents(seq_len)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "histograms",
        type=Path,
        help='JSON: {"counts": {name: [count of length 1, count of length 2, ...]}}',
    )
    main(parser.parse_args().histograms)
