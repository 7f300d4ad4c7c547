"""The result of a collator: a model's keyword arguments, movable to a device."""

from typing import Any

import numpy as np

from distpack.errors import DistpackError


class Batch(dict[str, Any]):
    """A `dict` of keyword arguments, to be used as `model(**batch)`."""

    def to(self, device: Any, non_blocking: bool = False) -> Batch:
        """Return a batch with every tensor on `device`, including those in nested masks.

        Args:
            device: A `torch.device`, or anything that it accepts.
            non_blocking: Passed to `Tensor.to`.

        Raises:
            DistpackError: If the batch holds NumPy arrays.
        """
        import torch
        from torch.nn.attention.flex_attention import BlockMask

        from distpack.loading.block_masks import move_block_mask

        device = torch.device(device)

        def move_value(value: Any) -> Any:
            match value:
                case torch.Tensor():
                    return value.to(device, non_blocking=non_blocking)
                case BlockMask():
                    return move_block_mask(value, device)
                case dict():
                    return {name: move_value(item) for name, item in value.items()}
                case np.ndarray():
                    raise DistpackError("Batch.to needs tensors='torch', got tensors='numpy'.")
            return value

        return Batch(move_value(self))
