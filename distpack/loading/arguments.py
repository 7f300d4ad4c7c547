"""Checks of the arguments that user code passes to the training API."""

from numbers import Integral
from typing import Any

from distpack.errors import DistpackError


def check_integer(name: str, value: Any, minimum: int) -> int:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise DistpackError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def check_type(name: str, value: Any, expected_type: Any, description: str) -> None:
    """Raise unless `value` is an `expected_type`, which `description` names for the user."""
    if not isinstance(value, expected_type):
        raise DistpackError(f"{name} must be {description}, got {type(value).__name__}.")
