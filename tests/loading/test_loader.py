import json
from itertools import islice, permutations

import numpy as np
import pytest
from support.jobs import read_rows

from distpack import Collator, DistpackError, Loader, PackedDataset
from distpack.loading.ranks import assign_rows_to_ranks


def list_row_indices(*views):
    return [index for view in views for index in view.selection["row"].tolist() if index >= 0]


def copy_state(source, target):
    target.load_state_dict(json.loads(json.dumps(source.state_dict())))
    return target


def test_the_dataset_returns_the_stored_rows(packed):
    dataset = PackedDataset(packed / "text")
    assert len(dataset.shards) > 3 and type(dataset[0]) is dict
    assert [{k: v.tolist() for k, v in row.items()} for row in dataset] == read_rows(
        packed / "text"
    )


def test_split_selects_the_validation_rows(packed):
    expected = [row["input_ids"][:3] for row in read_rows(packed / "text", "validation")]
    for dataset in (packed / "text", PackedDataset(packed / "text")):
        views = Loader(dataset, 1, split="validation", shuffle=False)
        assert [view.token_ids[0, :3].tolist() for view in views] == expected


def test_a_negative_step_counts_from_the_end(packed):
    loader = Loader(packed / "text", 10, epochs=2)
    assert loader[-1].selection.tolist() == loader[len(loader) - 1].selection.tolist()
    with pytest.raises(IndexError):
        loader[-len(loader) - 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"global_batch_size": 0}, "global_batch_size must be .* at least 1, got 0"),
        ({"global_batch_size": 2.5}, "global_batch_size must be an integer .* got 2.5"),
        ({"epochs": 0}, "epochs must be .* got 0"),
        ({"seed": -1}, "seed must be .* got -1"),
        ({"workers": -1}, "workers must be .* got -1"),
        ({"loss_scale": 0}, "loss_scale must be positive and finite, got 0"),
        ({"rank": 2, "world_size": 2}, r"rank must be in \[0, 2\) for world_size=2, got 2"),
        ({"split": "test"}, "has no 'test' rows .* Pass one as split="),
        ({"dataset": [{"input_ids": [1]}]}, "output must be the directory .* got list"),
        ({"masking": "bert"}, "masking must be a distpack.Masking.* got str"),
        ({"objective": {"retention": 0}}, "objective must be a distpack.Objective, got dict"),
        ({"canaries": 4}, "canaries must be a distpack.Canaries, got int"),
    ],
)
def test_an_invalid_argument_is_named_with_its_value(packed, arguments, message):
    with pytest.raises(DistpackError, match=message):
        Loader(**{"dataset": packed / "text", "global_batch_size": 2, **arguments})


def test_ranks_default_to_torchrun_variables_and_then_scale_the_loss(packed, monkeypatch):
    early_loader = Loader(packed / "text", 6)
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(DistpackError, match="got RANK=None"):
        Loader(packed / "text", 6)
    monkeypatch.setenv("RANK", "2")
    explicit_view = Loader(packed / "text", 6, rank=2, world_size=3)[0]
    token_count = Collator()(explicit_view)["num_items_in_batch"]
    assert token_count == explicit_view.objective_groups["denominator"].sum()
    for loader in (Loader(packed / "text", 6), early_loader):
        assert list_row_indices(loader[0]) == list_row_indices(explicit_view)
        assert Collator()(loader[0])["num_items_in_batch"] == token_count / 3
    assert Loader(packed / "text", 6, loss_scale=1)[0].loss_scale == 1
    assert len(Loader(packed / "text", 6, rank=0, world_size=1)[0]) == 6


def test_stopping_on_4_ranks_and_resuming_on_3_repeats_and_skips_nothing(packed):
    def create_loaders(world_size, **options):
        options |= {"world_size": world_size, "epochs": 2, "seed": 5}
        return [Loader(packed / "text", 10, rank=rank, **options) for rank in range(world_size)]

    expected = [list_row_indices(view) for view in create_loaders(1)[0]]
    stopped_loaders = [create_loaders(4, workers=1)[0], *create_loaders(4)[1:]]
    actual = [list_row_indices(*views) for views in islice(zip(*stopped_loaders), 7)]
    resumed_loaders = [copy_state(stopped_loaders[0], loader) for loader in create_loaders(3)]
    actual += [list_row_indices(*views) for views in zip(*resumed_loaders, strict=True)]
    assert list(map(sorted, actual)) == list(map(sorted, expected))
    order, row_count = sum(expected, []), len(resumed_loaders[0].dataset)
    first_epoch, second_epoch = order[:row_count], order[row_count:]
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(row_count)) != first_epoch
    assert first_epoch != second_epoch
    with pytest.raises(DistpackError, match="another dataset"):
        copy_state(stopped_loaders[0], Loader(packed / "chat", 10, seed=5))


def test_a_state_from_the_end_of_a_pass_resumes_with_the_next_pass(packed):
    loader = Loader(packed / "text", 10, epochs=2)
    assert len(list(islice(loader, len(loader)))) == len(loader)
    for resumed in (copy_state(loader, Loader(packed / "text", 10, epochs=2)), loader):
        epochs = [int(view.selection["epoch"][0]) for view in resumed]
        assert epochs == [2] * loader.steps_per_epoch + [3] * loader.steps_per_epoch


@pytest.mark.parametrize("batch_sizes", list(permutations([4, 7, 10, 25], 3)))
def test_changing_the_batch_size_keeps_the_row_order_and_full_batches(packed, batch_sizes):
    dataset = PackedDataset(packed / "text")
    expected = list_row_indices(*Loader(dataset, len(dataset), epochs=2))
    actual, loader = [], Loader(dataset, 1, epochs=2)
    for batch_size, step_count in zip(batch_sizes, (3, 2, None)):
        loader = copy_state(loader, Loader(dataset, batch_size, epochs=2))
        for view in islice(loader, step_count):
            actual += list_row_indices(view)
            assert len(list_row_indices(view)) == batch_size or len(actual) % len(dataset) == 0
            resumed = copy_state(loader, Loader(dataset, batch_size, epochs=2))
            if remaining := expected[len(actual) :]:
                assert list_row_indices(resumed[resumed.step])[0] == remaining[0]
    assert actual == expected


def test_balancing_lowers_the_slowest_ranks_cost_and_keeps_the_batch(packed):
    dataset = PackedDataset(packed / "text")
    row_costs = [sum(n * n for n in row["seq_lengths"]) for row in read_rows(packed / "text")]
    ratios = {}
    for balance in (False, True):
        loaders = [Loader(dataset, 16, rank=i, world_size=4, balance=balance) for i in range(4)]
        ratios[balance] = []
        for global_view, *views in zip(Loader(dataset, 16), *loaders):
            order = list if not balance else sorted
            assert order(list_row_indices(*views)) == order(list_row_indices(global_view))
            assert {len(view) for view in views} == {4}
            costs = [sum(row_costs[i] for i in list_row_indices(view)) for view in views]
            ratios[balance].append(max(costs) / np.mean(costs))
    assert (np.array(ratios[True]) <= ratios[False]).all()
    assert np.median(ratios[True]) < 1.08 and np.median(ratios[False]) > 1.15


def test_balancing_keeps_consecutive_slices_that_are_already_better():
    # Greedy assignment gives totals of 7 and 5 here.
    assert assign_rows_to_ranks(np.array([2.0, 2, 2, 3, 3]), 2, 3).tolist() == [0, 0, 0, 1, 1]
