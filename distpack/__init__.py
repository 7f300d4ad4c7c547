"""Train a tokenizer, encode a corpus and pack it into rows for training, as one Ray job."""

import lazy_loader

__version__ = "0.1.0"

# The exports are declared in __init__.pyi and imported on first use, so that `import distpack`
# loads neither Ray nor numba.
__getattr__, __dir__, _exports = lazy_loader.attach_stub(__name__, __file__)

# A star import must work without the torch extra.
_TORCH_EXPORTS = {
    "CanaryReport",
    "PackedTrainer",
    "TransformersStep",
    "branch_log_probs",
    "check_canaries",
    "compute_reference_log_probs",
    "loss",
    "sequence_log_probs",
    "token_log_probs",
}
__all__ = [name for name in _exports if name not in _TORCH_EXPORTS]
