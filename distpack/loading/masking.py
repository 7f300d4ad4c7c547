"""Seeded token masking. The result depends on the seed, epoch and dataset row, not on the batch."""

from typing import NamedTuple

import numpy as np

from distpack.errors import DistpackError
from distpack.kernels.hashing import derive_seed, hash_to_unit_interval
from distpack.loading.dataset import PackedDataset
from distpack.loading.objectives import Masking

# Independent random streams. The values determine the masks, so they must not change.
_SELECTION_STREAM, _RATE_STREAM, _REPLACEMENT_STREAM = range(3)


class MaskedTokens(NamedTuple):
    """Arrays with one value for each token position."""

    token_ids: np.ndarray
    weights: np.ndarray
    is_target: np.ndarray  # the model must predict the original token
    is_masked: np.ndarray  # replaced by the mask token
    is_counted: np.ndarray  # included in the denominator of the loss


def get_mask_token_id(masking: Masking, dataset: PackedDataset) -> int:
    token = masking.token or dataset.tokenizer.special_tokens_map.get("mask_token")
    if token is None:
        raise DistpackError("The tokenizer has no mask token. Name one with Masking(token=...).")
    return dataset.tokenizer.token_to_id(token, "Masking")


def mask_tokens(
    masking: Masking,
    dataset: PackedDataset,
    token_ids: np.ndarray,
    is_trained: np.ndarray,
    *,
    token_keys: np.ndarray,
    sequence_keys: np.ndarray,
    seed: int,
    epoch: int,
) -> MaskedTokens:
    """Mask `token_ids`. The keys identify each token and its sequence within the dataset."""

    def sample_uniform(keys: np.ndarray, stream: int) -> np.ndarray:
        return hash_to_unit_interval(keys, derive_seed(seed, epoch, stream))

    mask_token_id = get_mask_token_id(masking, dataset)
    is_maskable = is_trained & dataset.non_special_token_mask[token_ids]
    samples = sample_uniform(token_keys, _SELECTION_STREAM)
    if masking.style == "diffusion":
        rates = 1 - sample_uniform(sequence_keys, _RATE_STREAM) * (1 - masking.min_rate)
        is_target = is_maskable & (samples < rates)
        masked_ids = np.where(is_target, mask_token_id, token_ids)
        weights = (is_target / rates).astype(np.float32)
        return MaskedTokens(masked_ids, weights, is_target, is_target, is_maskable)
    is_target = is_maskable & (samples < masking.rate)
    is_masked = is_target & (samples < 0.8 * masking.rate)
    is_replaced = is_target & (samples >= 0.9 * masking.rate)
    masked_ids = np.where(is_masked, mask_token_id, token_ids)
    candidate_ids = np.flatnonzero(dataset.non_special_token_mask)
    choices = sample_uniform(token_keys[is_replaced], _REPLACEMENT_STREAM) * len(candidate_ids)
    masked_ids[is_replaced] = candidate_ids[choices.astype(np.int64)]
    return MaskedTokens(masked_ids, is_target.astype(np.float32), is_target, is_masked, is_target)
