"""Cooperative cancellation for tasks on threads, which cannot be killed as processes can."""

from concurrent.futures import CancelledError
from contextvars import ContextVar
from threading import Event

cancellation_event: ContextVar[Event | None] = ContextVar("cancellation_event", default=None)


def raise_if_cancelled() -> None:
    """Raise `CancelledError` if the runner has abandoned the task on this thread.

    Call this in every loop of a task whose duration is not bounded by a few seconds.
    """
    event = cancellation_event.get()
    if event is not None and event.is_set():
        raise CancelledError
