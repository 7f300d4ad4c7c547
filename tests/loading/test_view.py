import pytest
from support.jobs import read_rows

from distpack import DistpackError, Loader, Masking, PackedDataset, TrainingViewPort

PORT_NAMES = """selection roster_rows objective objective_groups objective_group_members canaries
token_ids mask_labels mask_weights autoregressive_labels retention_labels branch_labels branch_ids
source_slots logical_positions kinds parents"""


@pytest.mark.parametrize("name", ["text", "chat", "shared", "duplicated", "bert", "diffusion"])
def test_views_are_valid_and_denominators_are_global(packed, name):
    masking = Masking(name) if name in ("bert", "diffusion") else None
    dataset = PackedDataset(packed / ("bert" if masking else name))
    loaders = [Loader(dataset, 4, rank=rank, world_size=3, masking=masking) for rank in range(3)]
    for global_view, *rank_views in zip(Loader(dataset, 4, masking=masking), *loaders):
        denominators = global_view.objective_groups["denominator"]
        expected_ids = dict(zip(global_view.selection["row"], global_view.token_ids))
        for view in (global_view, *rank_views):
            view.validate()
            assert (view.objective_groups["denominator"] == denominators).all()
            for row_index, token_ids in zip(view.selection["row"], view.token_ids):
                assert row_index < 0 or (token_ids == expected_ids[row_index]).all()
        labels = global_view.autoregressive_labels, global_view.retention_labels
        assert denominators[[0, 2]].tolist() == [(port >= 0).sum() for port in labels]


def test_ports_equal_a_direct_reading_of_the_rows(packed):
    assert [port.value for port in TrainingViewPort.ALL] == PORT_NAMES.split()
    view = Loader(packed / "text", 500, shuffle=False)[0]
    for row_index, row in enumerate(read_rows(packed / "text")):
        expected = {name: [] for name in PORT_NAMES.split()}
        for length, source, offset in zip(row["seq_lengths"], row["seq_source"], row["seq_offset"]):
            start = len(expected["parents"])
            next_ids = [*row["input_ids"][start + 1 : start + length], -100]
            expected["retention_labels"] += next_ids if source else [-100] * length
            expected["autoregressive_labels"] += [-100] * length if source else next_ids
            expected["parents"] += [-1, *range(start, start + length - 1)]
            expected["logical_positions"] += range(length)
            expected["source_slots"] += range(offset, offset + length)
        expected["token_ids"] = row["input_ids"]
        for name, values in expected.items():
            assert not values or view[name][row_index, : len(values)].tolist() == values
    view.autoregressive_labels[0, view.roster_rows["length"][0] - 1] = 5
    with pytest.raises(DistpackError, match="crosses a boundary"):
        view.validate()


def test_masking_has_its_rates_and_changes_with_the_epoch(packed):
    first, second = Loader(packed / "bert", 500, masking=Masking(), epochs=2, shuffle=False)
    is_target, is_maskable = first.mask_labels >= 0, first.original_ids > 4
    assert (
        not (is_target & ~is_maskable).any()
        and abs(is_target.sum() / is_maskable.sum() - 0.15) < 0.02
    )
    assert abs((first.token_ids[is_target] == 4).mean() - 0.8) < 0.05
    assert ((first.kinds == 2) == (first.token_ids == 4)).all()
    assert (first.mask_labels != second.mask_labels).any()
    views = list(Loader(packed / "bert", 500, masking=Masking("diffusion"), epochs=8))
    weights = sum(view.mask_weights.sum() for view in views)
    assert abs(weights / sum(view.objective_groups["denominator"][1] for view in views) - 1) < 0.05
