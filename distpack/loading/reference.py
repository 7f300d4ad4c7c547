"""Scores every answer once with the reference model, so that training does not need that model."""

import os
from typing import Any

import torch

from distpack.errors import DistpackError
from distpack.loading.collator import Collator
from distpack.loading.dataset import PackedDataset
from distpack.loading.loader import Loader
from distpack.loading.losses import branch_log_probs, get_record_keys, get_token_logits
from distpack.loading.model_traits import find_transformers_model
from distpack.loading.probe import evaluation_mode
from distpack.loading.view import TrainingView


def score_answers(model: Any, collator: Collator, view: TrainingView) -> torch.Tensor:
    """Return `branch_log_probs` of `view`, computed without dropout or gradients."""
    with evaluation_mode(model):
        batch = collator(view).to(find_transformers_model(model).device)
        return branch_log_probs(view, get_token_logits(model(**batch), batch))


def compute_reference_log_probs(
    model: Any, dataset: PackedDataset | str | os.PathLike[str], batch_size: int = 1
) -> dict[tuple[int, int], list[float]]:
    """Score every answer of a preference output, for `reference_log_probs=`.

    Args:
        model: The reference model. Before training starts, this may be the model to be trained.
        dataset: One split, or the directory or URI of an output, for all of its splits.
        batch_size: The number of rows in one forward pass.

    Returns:
        The log-probabilities of each record's answers, by (file, record). `torch.save` stores it.

    Raises:
        DistpackError: If the output does not hold preferences.
    """
    splits = [dataset if isinstance(dataset, PackedDataset) else PackedDataset(dataset)]
    if splits[0].task != "preference":
        raise DistpackError(f"dataset must have the task 'preference', got {splits[0].task!r}.")
    if splits[0] is not dataset and splits[0].validation_dataset:
        splits.append(splits[0].validation_dataset)
    collator = Collator(model)
    log_probs: dict[tuple[int, int], list[float]] = {}
    for split in splits:
        for view in Loader(split, batch_size, rank=0, world_size=1, shuffle=False):
            log_probs |= dict(
                zip(get_record_keys(view), score_answers(model, collator, view).tolist())
            )
    return log_probs
