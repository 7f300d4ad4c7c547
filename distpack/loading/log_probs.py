"""Log-probabilities of tokens and sequences, from which custom losses are built."""

import numpy as np
import torch

from distpack.formats.chunks import IGNORE_INDEX
from distpack.loading.losses import check_argument_types, compute_log_probs
from distpack.loading.view import TrainingView


def token_log_probs(view: TrainingView, logits: torch.Tensor) -> torch.Tensor:
    """Return the log-probability of each trained token, given the tokens that it attends to.

    Args:
        view: The rows that `logits` were computed from.
        logits: The model's logits for `view`, in any layout of `Collator`.

    Returns:
        A tensor of the shape `view.shape`, in at least float32. Each value is at the position of
        its own token, and is 0 where `view.targets` is -100. It covers every answer of a record.

    Raises:
        DistpackError: If the shape of `logits` does not match `view`.
    """
    check_argument_types(view, logits=logits)
    _, log_probs = compute_log_probs(view, logits, view.targets, at_parent=True)
    indices = torch.as_tensor(np.flatnonzero(view.targets != IGNORE_INDEX), device=logits.device)
    return log_probs.new_zeros(view.targets.size).index_copy(0, indices, log_probs).view(view.shape)


def sequence_log_probs(view: TrainingView, logits: torch.Tensor) -> torch.Tensor:
    """Return the sum of `token_log_probs` over each sequence.

    Args:
        view: The rows that `logits` were computed from.
        logits: The model's logits for `view`, in any layout of `Collator`.

    Returns:
        A tensor with one value for each entry of `view.roster_rows`, like `view.fields`. For the
        separate answers of preference records, use `branch_log_probs`.

    Raises:
        DistpackError: If the shape of `logits` does not match `view`.
    """
    check_argument_types(view, logits=logits)
    _, log_probs = compute_log_probs(view, logits, view.targets, at_parent=True)
    indices = view.expand_segments(view.segments.sequence_indices)[view.targets != IGNORE_INDEX]
    sums = log_probs.new_zeros(len(view.roster_rows))
    return sums.index_add(0, torch.as_tensor(indices, device=logits.device), log_probs)
