"""A `transformers.Trainer` that optimizes `distpack.loss`: DPO, masked and weighted objectives."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from transformers import Trainer

from distpack.errors import DistpackError
from distpack.loading.arguments import check_type
from distpack.loading.collator import Collator
from distpack.loading.external_rows import build_view
from distpack.loading.losses import check_single_reference, get_token_logits, loss
from distpack.loading.objectives import Masking, Objective, check_objective_types
from distpack.loading.ports import PADDING_ROW_INDEX
from distpack.loading.reference import score_answers
from distpack.loading.view import TrainingView


@dataclass(frozen=True)
class _ViewBuilder:
    """The data loader's collate function. Tensors are built later, once the epoch is known."""

    objective: Objective | None
    masking: Masking | None
    seed: int

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, TrainingView]:
        return {"view": build_view(rows, self.objective, self.masking, self.seed)}


def _has_preference_loss(view: TrainingView) -> bool:
    batch = view.global_batch
    return bool(batch.objective.branch) and batch.dataset.task == "preference"


@contextmanager
def _disable_dropout(model: torch.nn.Module) -> Iterator[None]:
    """Zero the rates, because evaluation mode would also turn off gradient checkpointing."""
    rates = {module: module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)}
    try:
        for module in rates:
            module.p = 0
        yield
    finally:
        for module, rate in rates.items():
            module.p = rate


def _check_reference_is_independent(model: Any, reference_model: Any) -> None:
    trained_parameters = {parameter for parameter in model.parameters() if parameter.requires_grad}
    for name, parameter in reference_model.named_parameters():
        if parameter in trained_parameters:
            raise DistpackError(
                f"reference_model shares the trained parameter {name} with model, so it would "
                "change during training. Pass a copy.deepcopy of it, or "
                "reference_log_probs=compute_reference_log_probs(model, OUT)."
            )


class PackedTrainer(Trainer):
    """A `Trainer` for the objectives that a model's own loss cannot express.

    Each loss is divided by its count over all accumulation steps and ranks. Evaluation reports
    the loss only, divided by its count over the whole dataset.

    Args:
        model: The model to train, unless `model_init` builds it.
        args: The `TrainingArguments`. `remove_unused_columns` is turned off.
        data_collator: A `distpack.Collator`. The default is `Collator(model)`.
        objective: Loss coefficients that override the defaults of the task.
        masking: Enables masked training. The rows must come from `PackedDataset`.
        reference_model: The frozen reference model of the preference loss.
        reference_log_probs: A result of `compute_reference_log_probs`, in place of that model.
        reference_free: Whether to train on preferences without a reference.
        beta: The inverse temperature of the preference loss.
        disable_dropout: Whether the preference loss turns off the model's dropout layers. With
            dropout, the model's scores differ at random from the reference's.
        **options: Any other keyword argument of `Trainer`, such as `train_dataset`.

    Raises:
        DistpackError: If an argument is of another type, if `reference_model` shares trained
            parameters, or if a `Trainer` option is set that this loss would ignore. At the first
            step, if preference rows do not have exactly one of the three reference arguments.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Collator | None = None,
        *,
        objective: Objective | None = None,
        masking: Masking | None = None,
        reference_model: Any = None,
        reference_log_probs: Mapping[tuple[int, int], Any] | None = None,
        reference_free: bool = False,
        beta: float = 0.1,
        disable_dropout: bool = True,
        **options: Any,
    ) -> None:
        check_type("data_collator", data_collator, Collator | None, "a distpack.Collator")
        check_objective_types(objective, masking)
        super().__init__(model, args, **options)
        unsupported_options = {
            "label_smoothing_factor": self.args.label_smoothing_factor,
            "compute_loss_func": self.compute_loss_func,
            "compute_metrics": self.compute_metrics,
        }
        if names := [name for name, value in unsupported_options.items() if value]:
            raise DistpackError(
                f"PackedTrainer computes only distpack.loss, and would ignore {', '.join(names)}. "
                "Omit that, or use Trainer with data_collator=distpack.Collator(model)."
            )
        if self.args.n_gpu > 1:
            raise DistpackError(
                f"PackedTrainer needs one process for each GPU, got {self.args.n_gpu} GPUs in one. "
                "Launch with torchrun, or set CUDA_VISIBLE_DEVICES."
            )
        self.args.remove_unused_columns = False
        self.model_accepts_loss_kwargs = True  # stops the division by the accumulation steps
        self.data_collator = _ViewBuilder(objective, masking, self.args.seed)
        self._collator = data_collator or Collator(self.model)
        self._reference_model, self._reference_log_probs = reference_model, reference_log_probs
        self._reference_free, self._beta = reference_free, beta
        self._disables_dropout = disable_dropout
        if reference_model is not None:
            _check_reference_is_independent(self.model, reference_model)
            self._reference_collator = Collator(reference_model.to(self.args.device))

    def _count_terms(self, views: Iterable[TrainingView]) -> np.ndarray:
        """Return each loss term's count in `views`, summed over all ranks."""
        counts = np.sum([view.term_counts.sum(axis=1) for view in views], axis=0)
        totals = self.accelerator.reduce(torch.as_tensor(counts, device=self.args.device), "sum")
        return totals.cpu().numpy()

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> tuple[list[Any], torch.Tensor | None]:
        samples = list(islice(epoch_iterator, num_batches))
        if not (views := [sample["view"] for sample in samples]):
            return samples, None
        for view in views:
            view.global_batch.epoch = int(self.state.epoch or 0)
            view.global_batch.loss_scale = self.accelerator.num_processes
        denominators = self._count_terms(views)
        for view in views:
            view.global_batch.denominators = denominators
        return samples, torch.as_tensor(denominators.sum(), device=device)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        disables_dropout = self._disables_dropout and _has_preference_loss(inputs["view"])
        # The scope includes the backward pass, in which gradient checkpointing reruns the layers.
        with _disable_dropout(self.model) if disables_dropout else nullcontext():
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        view, reference = inputs["view"], self._reference_log_probs
        if _has_preference_loss(view):
            check_single_reference(
                reference_model=self._reference_model is not None,
                reference_log_probs=reference is not None,
                reference_free=self._reference_free,
            )
            if self._reference_model is not None:
                with self.accelerator.autocast():
                    reference = score_answers(self._reference_model, self._reference_collator, view)
        batch = self._collator(view).to(self.args.device)
        batch.pop("labels", None)
        batch.pop("num_items_in_batch", None)
        outputs = model(**batch)
        value = loss(
            view,
            get_token_logits(outputs, batch),
            reference_log_probs=reference,
            reference_free=self._reference_free,
            beta=self._beta,
        )
        return (value, outputs) if return_outputs else value

    def _drop_repeated_rows(self, view: TrainingView) -> TrainingView:
        """Replace with padding the rows that Accelerate repeats to fill the last batch."""
        rank = self.accelerator.process_index
        row_ranks = torch.full((len(view),), rank, device=self.args.device)
        row_count = int((self.accelerator.gather_for_metrics(row_ranks) == rank).sum())
        is_original = np.arange(len(view)) < row_count
        row_indices = np.where(is_original, view.row_indices, PADDING_ROW_INDEX)
        return TrainingView(view.global_batch, row_indices)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        # `Trainer` reports the mean of the batches' means, which depends on the batch size.
        views = (self._drop_repeated_rows(sample["view"]) for sample in dataloader)
        self._evaluation_denominators = self._count_terms(views)
        self._evaluation_loss = torch.zeros((), device=self.args.device)
        output = super().evaluation_loop(
            dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        )
        total = self.accelerator.reduce(self._evaluation_loss, "sum")
        assert output.metrics is not None
        output.metrics[f"{metric_key_prefix}_loss"] = total.item()
        return output

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[None, None, None]:
        view = self._drop_repeated_rows(inputs["view"])
        view.global_batch.denominators = self._evaluation_denominators
        with torch.no_grad(), self.compute_loss_context_manager():
            self._evaluation_loss += self.compute_loss(model, {"view": view})
        return None, None, None
