"""Turns rows into the arguments of a transformers model, in a layout that is correct for it."""

import logging
import os
from dataclasses import replace
from functools import cache
from typing import Any, Literal

import numpy as np

from distpack.errors import DistpackError
from distpack.formats.chunks import IGNORE_INDEX
from distpack.loading.batch import Batch
from distpack.loading.external_rows import ExternalRows, build_view, is_preference_row, to_row_list
from distpack.loading.layouts import LAYOUTS, SHARED_PROMPT_LAYOUTS, Layout, build_inputs
from distpack.loading.model_traits import ModelTraits, find_transformers_model, read_model_traits
from distpack.loading.view import TrainingView

logger = logging.getLogger(__name__)


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _find_config_conflict(layout: Layout, traits: ModelTraits) -> str | None:
    """Return why the model's config rules `layout` out, if it does."""
    implementation = traits.attention_implementation
    if layout == "padded":
        return None
    if traits.unprobeable_reason:
        return traits.unprobeable_reason
    if "flash" in implementation and layout != "cu_seqlens":
        return f"{implementation} takes no mask, and ignores position_ids above batch size 1"
    is_found_by_positions = layout in ("positions", "cu_seqlens") and "flash" not in implementation
    if is_found_by_positions and traits.unpositioned_token_id is not None:
        return "a pad token inside a sequence interrupts its positions, which would split it"
    if layout == "flex" and implementation != "flex_attention":
        return f"it needs attn_implementation='flex_attention', not {implementation!r}"
    if layout in ("mask", "flex") and traits.has_recurrent_layers:
        return "the model has recurrent or convolution layers, which ignore an attention mask"
    return None


def _list_packed_candidates(traits: ModelTraits) -> list[Layout]:
    """Return the packed layouts to probe, fastest first."""
    if "flash" in traits.attention_implementation:
        return ["cu_seqlens"]
    # Joining the rows would make a dense mask quadratic in the batch rather than in one row.
    return ["positions", "flex" if traits.attention_implementation == "flex_attention" else "mask"]


def _check_embedding_ranges(view: TrainingView, traits: ModelTraits) -> None:
    """Raise in place of an out-of-range embedding lookup, which on a GPU is a device assertion."""
    if traits.vocab_size and (token_id := int(view.token_ids.max())) >= traits.vocab_size:
        raise DistpackError(
            f"The rows have the token id {token_id}, but the model has {traits.vocab_size} token "
            "embeddings. Pack with the model's tokenizer, or call model.resize_token_embeddings "
            "before creating the collator."
        )
    limit, segments = traits.position_limit, view.segments
    if traits.has_position_table and limit:
        lengths = segments.prompt_lengths + segments.lengths
        if (length := int(lengths[segments.sequence_indices >= 0].max(initial=0))) > limit:
            raise DistpackError(
                f"A sequence has {length} tokens, but the model has {limit} position embeddings. "
                f"Pack with --seq-len {limit}."
            )


def _select_model_labels(
    view: TrainingView, traits: ModelTraits
) -> tuple[np.ndarray, float] | None:
    """Return labels and a denominator with which the model's own loss equals `distpack.loss`.

    Return None if an unweighted cross-entropy cannot express the objective.
    """
    batch = view.global_batch
    objective, dataset = batch.objective, batch.dataset
    if batch.masking:
        has_other_terms = objective.autoregressive or objective.retention or objective.branch
        has_next_token_loss = traits.is_causal is not None and traits.shifts_labels
        if batch.masking.style != "bert" or has_other_terms or has_next_token_loss:
            return None
        labels, coefficient = view.mask_labels, objective.masked
        count = batch.get_denominators(view)[1]
    else:
        is_weighted = objective.retention != objective.autoregressive
        if dataset.task == "preference" or (is_weighted and dataset.is_replay_source.any()):
            return None
        labels = view.targets if traits.shifts_labels else np.roll(view.targets, -1, axis=1)
        coefficient, count = objective.autoregressive, batch.get_denominators(view)[[0, 2]].sum()
    if not coefficient:
        return None
    scale = coefficient * batch.loss_scale
    return labels, max(int(count), 1) if scale == 1 else max(int(count), 1) / scale


class Collator:
    """Builds `model(**batch)` arguments with which every sequence is computed as if it were alone.

    Given a model, the collator reads its config and probes it once, then uses the fastest layout
    that passed. The probe changes no weight, gradient, mode or random state. Under FSDP, create
    the collator on every rank. A pickled collator does not contain the model.

    Args:
        model: A transformers model, optionally wrapped by DDP, FSDP, PEFT or `torch.compile`.
            Without one, `attention="auto"` means `"padded"`, and any other layout is unchecked.
            The name of a layout is also accepted here, in place of `attention`.
        tensors: `"torch"` or `"numpy"`.
        dtype: The dtype of a dense mask. The default is the model's, or float32.
        position_offset: The first position id. The default is the model's, or 0.
        attention: `"auto"`, or one layout: `"cu_seqlens"`, `"positions"`, `"flex"`, `"mask"` or
            `"padded"`.

    Raises:
        DistpackError: If an argument is invalid, or `attention` is incorrect for `model`.
    """

    def __init__(
        self,
        model: Any = None,
        tensors: Literal["torch", "numpy"] = "torch",
        dtype: Any = None,
        position_offset: int | None = None,
        *,
        attention: Layout | Literal["auto"] = "auto",
    ) -> None:
        choices = ("auto", *LAYOUTS)
        if isinstance(model, str) and model in choices and attention == "auto":
            model, attention = None, model  # type: ignore[assignment]
        if attention not in choices:
            raise DistpackError(f"attention must be one of {choices}, got {attention!r}.")
        if tensors not in ("torch", "numpy"):
            raise DistpackError(f"tensors must be 'torch' or 'numpy', got {tensors!r}.")
        if position_offset is not None and position_offset < 0:
            raise DistpackError(f"position_offset must be at least 0, got {position_offset!r}.")
        self.attention, self.tensors, self._dtype = attention, tensors, dtype
        self._traits = ModelTraits(mask_dtype=dtype, position_offset=position_offset or 0)
        self._model_name: str | None = None
        self._failures: dict[tuple[Layout, bool], str | None] = {}
        self._unprobed_model, self._process_id = model, os.getpid()
        if attention == "flex" and tensors == "numpy":
            raise DistpackError("attention='flex' needs tensors='torch', got tensors='numpy'.")
        if model is None:
            if attention == "auto":
                _warn_once(
                    "Collator() has no model, so it pads each sequence to a row of its own. Pass "
                    "the model, as in Collator(model), to restore packing."
                )
            return
        inner_model = find_transformers_model(model)
        self._model_name = type(inner_model).__name__
        if inner_model.config.is_encoder_decoder:
            raise DistpackError(
                f"model must be a decoder or an encoder, got the encoder-decoder "
                f"{self._model_name}. Packed rows have no separate decoder input."
            )
        model_offset = read_model_traits(inner_model).position_offset
        if position_offset not in (None, model_offset):
            raise DistpackError(
                f"position_offset must be {model_offset} for {self._model_name}, got "
                f"{position_offset}. Omit it."
            )
        self._probe(is_final=False)
        if self._unprobed_model is None:
            self._choose_layout(has_shared_prompts=False)

    def _probe(self, is_final: bool) -> None:
        """Probe the model. If it cannot run yet and not `is_final`, keep it for another attempt."""
        from distpack.loading.probe import describe_exception, probe_model

        model = self._unprobed_model
        traits = read_model_traits(find_transformers_model(model))
        if self._dtype is not None and self.tensors == "torch":
            traits = replace(traits, mask_dtype=self._dtype)
        candidates = (
            _list_packed_candidates(traits) if self.attention == "auto" else [self.attention]
        )
        conflicts = {layout: _find_config_conflict(layout, traits) for layout in candidates}
        layouts = [x for x, conflict in conflicts.items() if not conflict and x != "padded"]
        if self.tensors == "numpy" and "flex" in layouts:
            layouts.remove("flex")
        failures = {(x, shared): conflicts[x] for x in candidates for shared in (False, True)}
        failures |= {(x, shared): "it is unprobed" for x in layouts for shared in (False, True)}
        failures |= {("padded", False): None, ("padded", True): None}
        if not traits.unprobeable_reason:
            try:
                if os.getpid() != self._process_id:
                    raise RuntimeError("a forked worker cannot use its parent's model")
                result = probe_model(model, traits, layouts)
                traits, failures = result.traits, failures | result.failures
            except Exception as error:  # for example, FlashAttention before the move to a GPU
                if not is_final:
                    return
                _warn_once(
                    f"Collator cannot probe {self._model_name} ({describe_exception(error)}), so "
                    "only attention='padded' is available. Move the model to its device before "
                    "creating the collator."
                )
        if self.tensors == "numpy":
            traits = replace(traits, mask_dtype=self._dtype)
        self._traits, self._failures, self._unprobed_model = traits, failures, None
        logger.debug("Layout failures for %s: %s", self._model_name, failures)

    def _finish_probe(self) -> None:
        if self._unprobed_model is not None:
            self._probe(is_final=True)

    def __getstate__(self) -> dict[str, Any]:
        self._finish_probe()
        return self.__dict__

    def _choose_layout(self, has_shared_prompts: bool) -> Layout:
        requested = self.attention
        if has_shared_prompts and requested not in ("auto", *SHARED_PROMPT_LAYOUTS):
            raise DistpackError(
                f"attention={requested!r} cannot express shared prompts. Use attention='auto', or "
                "pack with --layout duplicated."
            )
        if self._model_name is None:
            return "padded" if requested == "auto" else requested
        self._finish_probe()
        for layout in LAYOUTS if requested == "auto" else [requested]:
            failure = self._failures.get((layout, has_shared_prompts), "it is unprobed")
            if failure is None:
                return layout
        remedy = "Omit attention=, and the collator picks a correct layout."
        if layout == "padded":
            remedy = "Its results depend on padding, so it cannot be batched exactly."
        raise DistpackError(
            f"attention={layout!r} is incorrect for {self._model_name}: {failure}. {remedy}"
        )

    def get_layout(self, view: TrainingView) -> Layout:
        """Return the layout in which this collator presents `view` to the model.

        Raises:
            DistpackError: If the requested layout or the model cannot train on `view`.
        """
        batch = view.global_batch
        layout = self._choose_layout(batch.dataset.has_shared_prompts)
        if batch.masking is None and self._traits.is_causal is False:
            raise DistpackError(
                f"{self._model_name} attends to later tokens, so it cannot be trained to predict "
                "them. Pass masking=Masking() to distpack.Loader or distpack.PackedTrainer."
            )
        if batch.masking and self._traits.is_causal:
            _warn_once(
                f"{self._model_name} is causal, so it predicts a masked token from earlier tokens "
                "only. Set config.is_causal = False for bidirectional attention."
            )
        if batch.masking and layout == "positions" and self._model_name is None:
            raise DistpackError(
                "attention='positions' does not separate sequences in masked training. Pass the "
                "model, as in Collator(model), and omit attention=."
            )
        return layout

    def __call__(self, view: TrainingView | ExternalRows) -> Batch:
        """Collate a view from `Loader`, or rows from another data loader.

        Args:
            view: A `TrainingView`, a list of rows, or a batch of columns.

        Returns:
            The model's keyword arguments. They include `labels` only if the model's own loss then
            equals `distpack.loss`. For rows, the trainer supplies the global token count.

        Raises:
            DistpackError: If the rows lack `seq_lengths`, are truncated, hold preferences or exceed
                the model's embeddings, or if the layout or the model cannot train on them.
        """
        is_view = isinstance(view, TrainingView)
        if not isinstance(view, TrainingView):
            rows = to_row_list(view)
            if any(map(is_preference_row, rows)):
                raise DistpackError(
                    "These are preference rows, and a language-modeling loss would also train on "
                    "their rejected answers. Use distpack.PackedTrainer, or distpack.Loader with "
                    "distpack.loss."
                )
            view = build_view(rows)
        layout = self.get_layout(view)
        _check_embedding_ranges(view, self._traits)
        labels, denominator = _select_model_labels(view, self._traits) or (None, 0)
        batch = build_inputs(view, layout, self._traits, self.tensors, labels)
        if labels is None or not is_view:
            return batch
        is_presumed_causal = self._traits.is_causal is None and not view.global_batch.masking
        if self._traits.uses_num_items_in_batch or is_presumed_causal:
            batch["num_items_in_batch"] = denominator
        may_take_mean = self.tensors == "torch" and not self._traits.uses_num_items_in_batch
        # A mean over the view's own labels is correct only if the view is the whole batch.
        if may_take_mean and denominator != np.count_nonzero(labels != IGNORE_INDEX):
            from distpack.loading.normalized_labels import NormalizedLabels

            batch["labels"] = NormalizedLabels.wrap(batch["labels"], denominator)
        return batch
