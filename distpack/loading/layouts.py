"""Builds a model's keyword arguments from a view, in one given layout."""

from typing import Any, Literal, get_args

import numpy as np

from distpack.formats.chunks import IGNORE_INDEX
from distpack.loading.attention_masks import build_additive_mask, compute_key_ranges
from distpack.loading.batch import Batch
from distpack.loading.model_traits import ModelTraits
from distpack.loading.padded_layout import PaddedLayout
from distpack.loading.view import TrainingView

Layout = Literal["cu_seqlens", "positions", "flex", "mask", "padded"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)
SHARED_PROMPT_LAYOUTS: tuple[Layout, ...] = ("flex", "mask", "padded")


def _is_causal(view: TrainingView, traits: ModelTraits) -> bool:
    return view.global_batch.masking is None if traits.is_causal is None else traits.is_causal


def _build_position_ids(view: TrainingView, traits: ModelTraits) -> np.ndarray:
    positions = view.logical_positions
    has_long_rows = traits.position_limit and traits.position_limit < view.shape[1]
    if not (has_long_rows or traits.position_offset):
        return positions
    is_token = view.expand_segments(view.segments.sequence_indices >= 0)
    if has_long_rows:
        positions = np.where(is_token, positions, positions % traits.position_limit)
    positions = positions + traits.position_offset
    is_unpositioned = is_token & (view.token_ids == traits.unpositioned_token_id)
    if is_unpositioned.any():
        layout = PaddedLayout(view)
        skipped_counts = layout.pad(is_unpositioned, False).cumsum(axis=1).ravel()
        positions[is_token] -= skipped_counts[layout.to_padded_indices(np.flatnonzero(is_token))]
        positions[is_unpositioned] = traits.unpositioned_token_id
    return positions


def _build_masks(view: TrainingView, layout: Layout, traits: ModelTraits, tensors: str) -> Any:
    """Return one mask, or a dict of masks by layer type if the model has several."""
    masks = {}
    for layer_type, pattern in traits.patterns.items():
        ranges = compute_key_ranges(view, _is_causal(view, traits), pattern)
        if layout == "flex":
            from distpack.loading.block_masks import build_block_mask

            masks[layer_type] = build_block_mask(ranges)
        else:
            masks[layer_type] = build_additive_mask(ranges, tensors, traits.mask_dtype)
    return masks if len(masks) > 1 else masks.popitem()[1]


def _extend_over_padding(view: TrainingView, traits: ModelTraits) -> TrainingView:
    """Return `view` with each sequence's padding as its last tokens, which aligns its length.

    Under causal attention, no token of the sequence attends to them. Otherwise they stay apart.
    """
    if not view.sequence_padding.any() or not _is_causal(view, traits):
        return view
    roster_rows = view.roster_rows.copy()
    roster_rows["length"] += view.sequence_padding
    if traits.has_position_table and roster_rows["length"].max() > (
        traits.position_limit or np.inf
    ):
        return view
    extended_view = TrainingView(view.global_batch, view.row_indices)
    extended_view.roster_rows, extended_view.token_ids = roster_rows, view.token_ids
    return extended_view


def _build_packed_inputs(view: TrainingView, layout: Layout, traits: ModelTraits) -> dict[str, Any]:
    if layout in ("cu_seqlens", "positions"):
        view = _extend_over_padding(view, traits)
    segments = view.segments
    inputs = {"input_ids": view.token_ids, "position_ids": _build_position_ids(view, traits)}
    if layout == "cu_seqlens" or traits.has_recurrent_layers:
        inputs["seq_idx"] = view.expand_segments(np.arange(len(segments.starts), dtype=np.int32))
    if layout != "cu_seqlens":
        return inputs
    offsets = np.append(segments.starts, view.token_ids.size).astype(np.int32)
    max_length = int(segments.lengths.max())
    return {
        **{name: values.reshape(1, -1) for name, values in inputs.items()},
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": max_length,
        "max_length_k": max_length,
    }


def build_inputs(
    view: TrainingView,
    layout: Layout,
    traits: ModelTraits,
    tensors: str = "torch",
    labels: np.ndarray | None = None,
) -> Batch:
    """Return the model's arguments. `labels` has the view's shape, and is rearranged to match."""
    if layout == "padded":
        # Without position ids, a model numbers its positions by its own convention.
        padded_layout = PaddedLayout(view)
        batch = Batch(
            input_ids=padded_layout.pad(view.token_ids, view.global_batch.dataset.pad_id),
            attention_mask=padded_layout.build_padding_mask(),
        )
        if labels is not None:
            batch["labels"] = padded_layout.pad(labels, IGNORE_INDEX, repeat=False)
    else:
        batch = Batch(_build_packed_inputs(view, layout, traits))
        if labels is not None:
            batch["labels"] = labels.reshape(batch["input_ids"].shape)
    if tensors == "torch":
        import torch

        for name, value in batch.items():
            if isinstance(value, np.ndarray):
                batch[name] = torch.from_numpy(value)
    if layout in ("mask", "flex"):
        batch["attention_mask"] = _build_masks(view, layout, traits, tensors)
    if _is_causal(view, traits):
        batch["use_cache"] = False  # with a cache, transformers ignores where positions restart
    return batch
