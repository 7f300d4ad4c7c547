"""Every use of Ray's private API. Check this module when upgrading Ray."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import ray
from ray._private import auto_init_hook, ray_constants, utils, worker


def get_task_attempt_number() -> int:
    """Return how many times the current task has been retried.

    This is the only bound on Ray Data's retries: `map_batches` is losing `max_retries`.
    """
    return worker.global_worker.core_worker.get_current_task_attempt_number()


def force_loopback_address() -> AbstractContextManager[Any]:
    """Make loopback the address of nodes started in this context.

    Ray reads the equivalent environment variable on import, which the caller may have done.
    """
    return patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


def disable_auto_init() -> None:
    """Stop Ray calls in this process from starting a cluster when none is connected."""
    auto_init_hook.enable_auto_connect = False
    # Such a call then fails, which a thread of Ray Data would log with a traceback.
    logging.getLogger("ray.data.exceptions").addFilter(lambda _: ray.is_initialized())


@contextmanager
def keep_sigterm_handler() -> Iterator[None]:
    """Stop `ray.init` from replacing the program's SIGTERM handler with its native stack dump."""
    handler = signal.getsignal(signal.SIGTERM)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        with (
            patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
            patch.object(utils, "set_sigterm_handler"),
        ):
            yield
    finally:
        signal.signal(signal.SIGTERM, handler)
