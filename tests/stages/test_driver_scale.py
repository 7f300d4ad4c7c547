"""The driver's state for each document partition stays small."""

import numpy as np
import pytest

from benchmarks.driver_scale import measure_driver
from distpack.packing.best_fit import LengthHistogram
from distpack.stages.pack.histograms import CompressedHistogram


@pytest.mark.parametrize("seq_len", [2048, 1 << 20])
@pytest.mark.parametrize("sequence_count", [0, 32_000])
def test_histogram_of_a_partition_compresses_losslessly_to_a_few_kilobytes(seq_len, sequence_count):
    lengths = np.random.default_rng(0).lognormal(6.2, 1.2, sequence_count).astype(np.int64)
    lengths = lengths.clip(1, seq_len)
    compressed = CompressedHistogram.from_histogram(LengthHistogram.from_lengths(lengths))
    np.testing.assert_equal(tuple(compressed.decompress()), np.unique(lengths, return_counts=True))
    assert len(compressed.data) < 6000


def test_driver_accounts_for_every_synthetic_token_through_two_shuffle_passes(tokenizer, capsys):
    measure_driver(str(tokenizer), 10**10, 1000, 2048)
    report = capsys.readouterr().out
    assert "10,000,000,000 tokens, tasks" in report and "_repartition_blocks" in report
