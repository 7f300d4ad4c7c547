import numpy as np
import pytest
from support.jobs import read_sequences, run_job
from support.texts import write_jsonl

import distpack
from distpack.formats.boundary_tokens import BoundaryTokens
from distpack.packing.segmentation import PackingPolicy, filter_and_segment_documents
from distpack.packing.token_window import sample_token_window


@pytest.mark.parametrize("mode", ["truncated", "wrapped", "whole"])
def test_long_documents_get_their_fraction_of_a_small_quota(mode):
    lengths = np.array([10] * 2000 + [2000] * 10)  # each length has half of the tokens
    boundary_tokens = BoundaryTokens((1,), (2,), wraps_each_sequence=mode == "wrapped")
    policy = PackingPolicy(64, "auto", "split", None, 1, boundary_tokens, None, 0)
    indices = np.arange(len(lengths))
    segmented = filter_and_segment_documents(indices, lengths, indices * 0, policy)
    all_sequences = segmented.sequences
    token_counts = np.bincount(all_sequences.document_index, all_sequences.length).astype(int)
    sampled_counts = np.zeros(len(lengths))
    for seed in range(400):
        arguments = lengths, token_counts, 1500, seed, policy, mode != "whole"
        sequences = sample_token_window(segmented, *arguments).sequences
        assert mode == "whole" or 1496 <= sequences.length.sum() <= 1500
        sampled_counts += np.bincount(sequences.document_index, sequences.length, len(lengths))
    expected_count = 400 * 1500 * token_counts[2000:].sum() / token_counts.sum()
    assert sampled_counts[2000:].sum() == pytest.approx(expected_count, rel=0.15)


def test_budget_below_the_length_of_every_document_is_met(tmp_path, tokenizer):
    source = write_jsonl(tmp_path / "a.jsonl", [f"{index} word" * 900 for index in range(5)])
    settings = {"tokenizer": tokenizer, "seq_len": 64, "token_budget": 500}
    run_job("pack", source, tmp_path / "out", **settings)
    assert sum(sequence["lengths"] for sequence in read_sequences(tmp_path / "out")) == 500
    assert distpack.verify(tmp_path / "out") == []
