"""The reference loss, answer scores and the canary check, for logits in any layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from distpack.errors import DistpackError
from distpack.formats.chunks import IGNORE_INDEX
from distpack.loading.arguments import check_type
from distpack.loading.padded_layout import PaddedLayout
from distpack.loading.view import TrainingView

# A result of `branch_log_probs` for one view, or each record's row of it by (file, record).
type ReferenceLogProbs = torch.Tensor | np.ndarray | Mapping[tuple[int, int], Any]


def check_argument_types(view: TrainingView, **logits_by_name: torch.Tensor) -> None:
    check_type("view", view, TrainingView, "a view from distpack.Loader, before collation")
    for name, logits in logits_by_name.items():
        check_type(name, logits, torch.Tensor, "a tensor, such as model(**batch).logits")


def get_token_logits(outputs: Any, batch: Mapping[str, Any]) -> torch.Tensor:
    """Return the logits of `batch`, without the virtual tokens that prompt tuning prepends."""
    logits, width = outputs["logits"], batch["input_ids"].shape[1]
    return logits[:, -width:] if logits.shape[1] > width else logits


def select_logits(
    view: TrainingView, logits: torch.Tensor, token_indices: np.ndarray, at_parent: bool = False
) -> torch.Tensor:
    """Return the logits at flat indices into the view, or at those tokens' parents."""
    layout, (row_count, seq_len) = PaddedLayout(view), view.shape
    if logits.shape[:-1] == layout.shape:
        indices = layout.to_padded_indices(token_indices) - at_parent
    elif logits.shape[:-1] in (view.shape, (1, row_count * seq_len), (row_count * seq_len,)):
        indices = token_indices
        if at_parent:
            indices = indices - indices % seq_len + view.parents.ravel()[indices]
    else:
        raise DistpackError(
            f"logits has the shape {tuple(logits.shape)}, but this view has {view.shape} token "
            f"positions when packed and {layout.shape} when padded. Pass the logits of every "
            "position of the batch that was collated from this view, and of no virtual token."
        )
    return logits.flatten(0, -2)[torch.as_tensor(indices, device=logits.device)]


def compute_log_probs(
    view: TrainingView, logits: torch.Tensor, labels: np.ndarray, at_parent: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each label, return the log-probabilities of the vocabulary and that of the label."""
    token_indices = np.flatnonzero(labels != IGNORE_INDEX)
    selected = select_logits(view, logits, token_indices, at_parent)
    log_probs = selected.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    label_ids = torch.as_tensor(labels.ravel()[token_indices], device=logits.device)
    return log_probs, log_probs.gather(1, label_ids[:, None])[:, 0]


def branch_log_probs(view: TrainingView, logits: torch.Tensor) -> torch.Tensor:
    """Return the summed log-probability of each answer of each preference record.

    Args:
        view: Preference rows.
        logits: The model's logits for `view`, in any layout of `Collator`.

    Returns:
        A tensor with a row for each entry of `view.roster_rows` and a column for each answer. It
        holds -inf where a record has fewer answers.

    Raises:
        DistpackError: If the shape of `logits` does not match `view`.
    """
    check_argument_types(view, logits=logits)
    labels, segments = view.branch_labels, view.segments
    _, token_log_probs = compute_log_probs(view, logits, labels, at_parent=True)
    shape = len(view.roster_rows), segments.answer_count
    is_branch = segments.branch_ids >= 0
    sums = np.full(shape, -np.inf)
    sums[segments.sequence_indices[is_branch], segments.branch_ids[is_branch]] = 0
    cells = view.expand_segments(segments.sequence_indices * shape[1] + segments.branch_ids)
    cells = torch.as_tensor(cells[labels != IGNORE_INDEX], device=logits.device)
    initial_sums = token_log_probs.new_tensor(sums).ravel()
    return initial_sums.index_add(0, cells, token_log_probs).reshape(shape)


def get_record_keys(view: TrainingView) -> list[tuple[int, int]]:
    """Return each sequence's (file, record), which is the same in every epoch and on any rank."""
    return view.roster_rows[["file", "record"]].tolist()


def _align_reference(
    view: TrainingView, reference: ReferenceLogProbs, scores: torch.Tensor
) -> torch.Tensor:
    """Return `reference` with the shape, dtype and device of `scores`."""
    if isinstance(reference, Mapping):
        keys = get_record_keys(view)
        if missing_keys := [key for key in keys if key not in reference]:
            raise DistpackError(
                f"reference_log_probs has no entry for (file, record) {missing_keys[0]}. Compute "
                "it from the same output and split."
            )
        rows = [torch.as_tensor(reference[key]) for key in keys]
        reference = torch.nn.utils.rnn.pad_sequence(rows, True, -np.inf) if rows else scores
    aligned = torch.as_tensor(reference).detach().to(scores)
    shape = tuple(aligned.shape)
    if aligned.ndim == 2:
        aligned = aligned[:, : scores.shape[1]]
    if aligned.shape != scores.shape or (scores.isfinite() & ~aligned.isfinite()).any():
        raise DistpackError(
            f"reference_log_probs must hold a finite value for every answer of this view, in the "
            f"shape {tuple(scores.shape)}; got the shape {shape}. Pass branch_log_probs(view, "
            "reference_logits) of the same view."
        )
    return aligned.nan_to_num(nan=0, neginf=0)


def check_single_reference(**is_given: bool) -> None:
    """Raise unless exactly one of the named arguments selects the preference loss's reference."""
    given = [name for name, flag in is_given.items() if flag]
    if len(given) != 1:
        *names, last_name = is_given
        raise DistpackError(
            f"The preference loss needs exactly one of {', '.join(names)} or {last_name}=True, got "
            f"{' and '.join(given) or 'none'}."
        )


def loss(
    view: TrainingView,
    logits: torch.Tensor,
    *,
    reference_logits: torch.Tensor | None = None,
    reference_log_probs: ReferenceLogProbs | None = None,
    reference_free: bool = False,
    beta: float = 0.1,
) -> torch.Tensor:
    """Return this view's part of the global batch's loss, times `view.loss_scale`.

    Each term is a sum over the view, divided by a count over the global batch, so the parts add up
    over micro-batches. The autoregressive and retention terms share one count. The branch term is
    the cross-entropy of the first answer among all answers, on `beta` times their log-probabilities
    less the reference's. For two answers, that is DPO.

    Args:
        view: The rows that `logits` were computed from.
        logits: The model's logits, in any layout of `Collator`.
        reference_logits: The reference model's logits for `view`.
        reference_log_probs: Cached scores of the reference model: `branch_log_probs` of this view,
            or the result of `compute_reference_log_probs`.
        reference_free: Whether to train on preferences without a reference model.
        beta: The inverse temperature of the branch term.

    Returns:
        A scalar. It is 0, and still differentiable, for a view of padding rows.

    Raises:
        DistpackError: If a shape does not match `view`, or if the branch term is active and not
            exactly one of the three reference arguments is given.
    """
    check_argument_types(view, logits=logits)
    batch = view.global_batch
    objective = batch.objective
    if objective.branch and batch.dataset.task == "preference":
        check_single_reference(
            reference_logits=reference_logits is not None,
            reference_log_probs=reference_log_probs is not None,
            reference_free=reference_free,
        )
    if not beta > 0:
        raise DistpackError(f"beta must be positive, got {beta!r}.")

    def sum_token_losses(labels: np.ndarray, weights: np.ndarray | None = None) -> torch.Tensor:
        _, log_probs = compute_log_probs(view, logits, labels)
        if weights is not None:
            log_probs = log_probs * log_probs.new_tensor(weights[labels != IGNORE_INDEX])
        return -log_probs.sum()

    def sum_branch_losses() -> torch.Tensor:
        scores, reference = branch_log_probs(view, logits), reference_log_probs
        if reference_logits is not None:
            check_argument_types(view, reference_logits=reference_logits)
            reference = branch_log_probs(view, reference_logits.detach())
        if reference is not None:
            scores = scores - _align_reference(view, reference, scores)
        return -(beta * scores[~scores[:, 0].isneginf()]).log_softmax(-1)[:, 0].sum()

    main_count, masked_count, replay_count, record_count = batch.get_denominators(view).tolist()
    next_token_count = main_count + replay_count
    # A rank that holds only padding must still take part in the backward pass.
    total = logits[:0].sum().float()
    if objective.autoregressive and main_count:
        term = sum_token_losses(view.autoregressive_labels)
        total = total + objective.autoregressive * term / next_token_count
    if objective.retention and replay_count:
        term = sum_token_losses(view.retention_labels)
        total = total + objective.retention * term / next_token_count
    if objective.masked and masked_count:
        term = sum_token_losses(view.mask_labels, view.mask_weights)
        total = total + objective.masked * term / masked_count
    if objective.branch and record_count:
        total = total + objective.branch * sum_branch_losses() / record_count
    return total * batch.loss_scale


@dataclass(frozen=True)
class CanaryReport:
    """The result of `check_canaries`.

    Attributes:
        accepted: Whether every canary row is within the bounds of `Canaries`.
        retained: For each row, the fraction of the baseline's correct predictions that the
            candidate also makes.
        drift: For each row, the mean absolute change in the log-probabilities of its labels.
    """

    accepted: bool
    retained: np.ndarray
    drift: np.ndarray


@torch.no_grad()
def check_canaries(
    view: TrainingView, baseline_logits: torch.Tensor, candidate_logits: torch.Tensor
) -> CanaryReport:
    """Compare two models on the canary rows.

    Args:
        view: Any view from the loader.
        baseline_logits: The previous model's logits for `view.canary_view()`.
        candidate_logits: The updated model's logits for the same rows.

    Returns:
        The measurements for each row, and whether all are within bounds.

    Raises:
        DistpackError: If the output has no validation split, or a shape does not match.
    """
    check_argument_types(view, baseline_logits=baseline_logits, candidate_logits=candidate_logits)
    canary_view = view.canary_view()
    is_next_token = canary_view.global_batch.masking is None
    labels = canary_view.targets if is_next_token else canary_view.mask_labels
    label_rows, label_ids = np.nonzero(labels != IGNORE_INDEX)[0], labels[labels != IGNORE_INDEX]
    is_correct, label_log_probs = [], []
    for logits in (baseline_logits, candidate_logits):
        log_probs, of_labels = compute_log_probs(canary_view, logits, labels, is_next_token)
        is_correct.append(log_probs.argmax(-1).cpu().numpy() == label_ids)
        label_log_probs.append(of_labels.cpu().numpy())

    def average_by_row(values: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
        sums, counts = (np.bincount(label_rows, x, len(canary_view)) for x in (values, is_counted))
        return sums / np.maximum(counts, 1)

    retained = 1 - average_by_row(is_correct[0] & ~is_correct[1], is_correct[0])
    changes = np.abs(label_log_probs[1] - label_log_probs[0])
    drift = average_by_row(changes, np.ones(len(changes)))
    bounds = view.canaries
    is_within_bounds = (retained >= bounds["min_retained"]) & (drift <= bounds["max_drift"])
    return CanaryReport(bool(is_within_bounds.all()), retained, drift)
