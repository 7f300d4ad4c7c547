"""Configuration of a training view: loss coefficients, masking and canaries."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Literal

from distpack.errors import DistpackError
from distpack.loading.arguments import check_type


@dataclass(frozen=True)
class Objective:
    """The coefficient of each loss term. A coefficient left as `None` keeps its default.

    The field order is the order of the terms in the `objective` and `objective_groups` ports.

    Args:
        autoregressive: Next-token prediction. The default is 1, or 0 with masking or preferences.
        masked: Prediction of masked tokens. The default is 1 with masking, otherwise 0.
        retention: Next-token prediction on sources marked `replay`. The default is 1, or 0 with
            masking or preferences.
        branch: The preference loss. The default is 1 for preference rows, otherwise 0.

    Raises:
        DistpackError: If a coefficient is not finite.
    """

    autoregressive: float | None = None
    masked: float | None = None
    retention: float | None = None
    branch: float | None = None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and not math.isfinite(value):
                raise DistpackError(f"{name} must be a finite number, got {value!r}.")


@dataclass(frozen=True)
class Masking:
    """How tokens are selected and corrupted for masked training.

    Args:
        style: `"bert"` selects the fraction `rate` of the tokens, then masks 80% of those,
            replaces 10% with random tokens and keeps 10%. `"diffusion"` samples a rate t for each
            sequence, masks that fraction of its tokens and weights their loss by 1 / t.
        rate: The selection rate of the `"bert"` style.
        min_rate: The lower bound of t in the `"diffusion"` style.
        token: The mask token. It is required only if the tokenizer defines none.

    Raises:
        DistpackError: If `style` is unknown or a rate is outside (0, 1].
    """

    style: Literal["bert", "diffusion"] = "bert"
    rate: float = 0.15
    min_rate: float = 0.001
    token: str | None = None

    def __post_init__(self) -> None:
        if self.style not in ("bert", "diffusion"):
            raise DistpackError(f"style must be 'bert' or 'diffusion', got {self.style!r}.")
        for name, rate in (("rate", self.rate), ("min_rate", self.min_rate)):
            if not 0 < rate <= 1:
                raise DistpackError(f"{name} must be in (0, 1], got {rate!r}.")


@dataclass(frozen=True)
class Canaries:
    """Validation rows on which a model update is compared with the previous model.

    Args:
        rows: How many rows to use, from the start of the validation split.
        min_retained: The minimum fraction of a row's correct predictions that must stay correct.
        max_drift: The maximum mean absolute change in the log-probabilities of a row's tokens.

    Raises:
        DistpackError: If `rows` is negative.
    """

    rows: int = 8
    min_retained: float = 0.9
    max_drift: float = 0.5

    def __post_init__(self) -> None:
        if self.rows < 0:
            raise DistpackError(f"rows must be at least 0, got {self.rows!r}.")


def check_objective_types(objective: Objective | None, masking: Masking | None) -> None:
    check_type("objective", objective, Objective | None, "a distpack.Objective")
    check_type("masking", masking, Masking | None, "a distpack.Masking, such as Masking('bert')")


def resolve_objective(objective: Objective | None, task: str, masking: Masking | None) -> Objective:
    """Return `objective` with each unset coefficient replaced by the default for the task."""
    check_objective_types(objective, masking)
    is_next_token = masking is None and task != "preference"
    defaults = Objective(
        autoregressive=float(is_next_token),
        masked=float(masking is not None),
        retention=float(is_next_token),
        branch=float(masking is None and task == "preference"),
    )
    if objective is None:
        return defaults
    if objective.masked and masking is None:
        raise DistpackError(f"Objective(masked={objective.masked}) requires masking=Masking(...).")
    overrides = {name: value for name, value in asdict(objective).items() if value is not None}
    return replace(defaults, **overrides)
