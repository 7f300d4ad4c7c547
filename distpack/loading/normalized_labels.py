"""Labels that make a model's mean cross-entropy use the denominator of the global batch.

Most causal models accept `num_items_in_batch`. BERT and others instead call `CrossEntropyLoss()`,
whose mean over one micro-batch does not add up over micro-batches and is NaN without labels. The
labels are the only argument that reaches that call, so they carry the denominator, through torch's
`__torch_function__` protocol. The model itself is not modified.
"""

from collections.abc import Callable
from typing import Any

import torch

_UNWRAPPED_GETTERS = torch.overrides.get_default_nowrap_functions()  # `_base` and `grad`


class NormalizedLabels(torch.Tensor):
    """An int64 tensor for which `cross_entropy(reduction="mean")` divides by `denominator`."""

    denominator: float

    @classmethod
    def wrap(cls, labels: torch.Tensor, denominator: float) -> NormalizedLabels:
        wrapped = labels.as_subclass(cls)
        wrapped.denominator = denominator
        return wrapped

    def __deepcopy__(self, memo: dict[int, Any]) -> NormalizedLabels:
        return self.clone()

    @classmethod
    @torch.compiler.disable  # when traced, a reshaped tensor silently loses the override
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            is_cross_entropy = func is torch.nn.functional.cross_entropy
            if is_cross_entropy and kwargs.get("reduction", "mean") == "mean":
                return func(*args, **{**kwargs, "reduction": "sum"}) / args[1].denominator
            result = func(*args, **kwargs)
            # Models move, slice and reshape the labels before they compute the loss.
            is_derived = args and isinstance(args[0], cls) and type(result) is torch.Tensor
            if is_derived and result.dtype == torch.int64 and func not in _UNWRAPPED_GETTERS:
                return cls.wrap(result, args[0].denominator)
            return result
