from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distpack import DistpackError, PackingStats, SequencePacker, plan_rows
from distpack.packing.best_fit import LengthHistogram
from distpack.packing.plan import build_plan

BIN_PACKING_STRATEGIES = ["auto", "optimal", "best-fit", "first-fit", "similar-length", "random"]
document_lists = st.lists(st.lists(st.integers(0, 99), max_size=30), max_size=25)
sequence_limits = st.none() | st.integers(1, 4)


@pytest.mark.parametrize("strategy", [*BIN_PACKING_STRATEGIES, "concat"])
@given(document_lists, st.integers(1, 20), sequence_limits, st.none() | st.just(100))
def test_unpack_inverts_pack(strategy, documents, seq_len, max_sequences, separator):
    max_sequences = None if strategy == "concat" else max_sequences
    packer = SequencePacker(
        seq_len, strategy=strategy, max_sequences=max_sequences, separator=separator
    )
    packed = packer.pack(documents)
    assert packer.unpack(packed) == documents and not packed.ledger.find_count_mismatches()
    for ids, lengths in zip(packed.input_ids, packed.seq_lengths):
        assert 0 < len(ids) == sum(lengths) <= seq_len and len(lengths) <= (
            max_sequences or seq_len
        )
    if strategy == "concat":
        assert all(len(ids) == seq_len for ids in packed.input_ids[:-1])


@pytest.mark.parametrize("overflow", ["truncate", "drop"])
@given(document_lists, st.integers(1, 20), st.integers(1, 5))
def test_excluded_tokens_are_counted_and_not_reported_as_saved(
    overflow, documents, seq_len, min_length
):
    packer = SequencePacker(seq_len, overflow=overflow, min_length=min_length)
    packed = packer.pack(documents)
    max_length = seq_len if overflow == "drop" else 99
    expected = [ids[:seq_len] if min_length <= len(ids) <= max_length else [] for ids in documents]
    assert packer.unpack(packed) == expected and not packed.ledger.find_count_mismatches()
    excluded_token_count = sum(map(len, documents)) - sum(map(len, expected))
    assert packed.ledger.dropped_tokens + packed.ledger.truncated_tokens == excluded_token_count
    assert packed.stats.unpacked_sequences == sum(
        ids != expected_ids or not ids for ids, expected_ids in zip(documents, expected)
    )
    assert packed.stats.tokens_saved == (sum(map(bool, expected)) - len(packed)) * seq_len


def pack_sequentially(lengths, seq_len, select_row):
    free_tokens, row_indices = [], []
    for length in lengths:
        candidates = [row for row, capacity in enumerate(free_tokens) if capacity >= length]
        if not candidates:
            candidates = [len(free_tokens)]
            free_tokens.append(seq_len)
        row_indices.append(select_row(candidates, key=lambda row: free_tokens[row]))
        free_tokens[row_indices[-1]] -= length
    return row_indices


@given(st.lists(st.integers(1, 30), min_size=1, max_size=80))
def test_best_fit_and_first_fit_match_reference_implementation(lengths):
    expected = pack_sequentially(sorted(lengths, reverse=True), 30, min)
    assert plan_rows(lengths, 30, strategy="best-fit").max() == max(expected)
    expected = pack_sequentially(lengths, 30, lambda candidates, key: candidates[0])
    assert plan_rows(lengths, 30, strategy="first-fit").tolist() == expected


@given(st.lists(st.integers(1, 20), min_size=1, max_size=9), sequence_limits)
def test_optimum_is_between_lower_bound_and_planned_row_count(lengths, max_sequences):
    @cache
    def compute_min_rows(remaining_indices, free_tokens, sequence_count):
        def count_rows_with_next(index):
            length, other_indices = lengths[index], remaining_indices - {index}
            if length <= free_tokens and sequence_count < (max_sequences or 99):
                return compute_min_rows(other_indices, free_tokens - length, sequence_count + 1)
            return 1 + compute_min_rows(other_indices, 20 - length, 1)

        return min(map(count_rows_with_next, remaining_indices), default=0)

    best_fit, optimal = (
        build_plan(LengthHistogram.from_lengths(np.array(lengths)), 20, strategy, max_sequences)
        for strategy in ("best-fit", "optimal")
    )
    optimum = compute_min_rows(frozenset(range(len(lengths))), 0, 0)
    assert optimal.lower_bound.row_count <= optimum <= optimal.row_count <= best_fit.row_count


@pytest.mark.parametrize("seq_len", [384, 2048, 1 << 20])
def test_solver_uses_fewer_rows_than_best_fit(seq_len):
    length_fractions = np.random.default_rng(0).normal(0.36, 0.08, 30_000).clip(0.05, 1)
    lengths = (length_fractions * seq_len).astype(int)
    auto, best_fit = (
        plan_rows(lengths, seq_len, strategy=strategy) for strategy in ("auto", "best-fit")
    )
    row_lengths = np.bincount(auto, lengths)
    assert row_lengths.min() > 0 and row_lengths.max() <= seq_len
    assert len(row_lengths) < 0.97 * best_fit.max()
    assert (auto == plan_rows(lengths, seq_len)).all()


def test_stats_match_their_definitions():
    stats = PackingStats(7, 6, 2, 30, 16) + PackingStats(3, 3, 1, 10, 16)
    assert stats.total_sequences == 10
    assert (stats.num_packed_sequences, stats.unpacked_sequences) == (3, 1)
    assert (stats.avg_sequences_per_pack, stats.compression_ratio) == (3, 3)
    assert (stats.avg_efficiency, stats.tokens_saved) == (40 / 48, 96)
    assert set(PackingStats().to_dict().values()) == {0}


def test_invalid_length_error_names_index_and_value():
    with pytest.raises(DistpackError, match=r"lengths\[1\] must be in \[1, 8\], got 9"):
        plan_rows([3, 9], 8)


def test_plan_rows_rejects_concat():
    with pytest.raises(DistpackError, match="strategy='concat'.*SequencePacker"):
        plan_rows([3, 5], 8, strategy="concat")


def test_suggest_seq_len_returns_smallest_sufficient_power_of_two():
    assert SequencePacker.suggest_seq_len([10, 50, 100, 28, 128] * 100) == 128
