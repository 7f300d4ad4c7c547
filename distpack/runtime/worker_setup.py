"""Prepares a Ray worker process for the tasks of one job."""

import gc
import os
from collections.abc import Callable
from typing import NamedTuple

import ray

from distpack import storage
from distpack.runtime.runner import GC_THRESHOLD

# A node's own role is for AWS, so another endpoint also needs the driver's credentials.
_S3_VARIABLES = (
    *storage.S3_ENDPOINT_VARIABLES,
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)

_applied_setup_ids: set[str] = set()


def get_endpoint_environment() -> dict[str, str]:
    """Return the variables that a worker needs to reach the driver's custom S3 endpoint, if any."""
    if os.environ.keys().isdisjoint(storage.S3_ENDPOINT_VARIABLES):
        return {}
    return {name: os.environ[name] for name in _S3_VARIABLES if name in os.environ}


class WorkerSetup(NamedTuple):
    """It travels with each call, because a `runtime_env` would be shown in Ray's dashboard."""

    setup_id: str
    environment: dict[str, str]
    node_check: Callable[[str], None] | None = None

    def apply_once(self) -> None:
        if self.setup_id in _applied_setup_ids:
            return
        if home_directory := os.environ.pop("DISTPACK_REAL_HOME", None):
            os.environ["HOME"] = home_directory  # it holds the cloud credentials
        gc.set_threshold(GC_THRESHOLD)
        os.environ.update(self.environment)
        if self.node_check:
            node_id = ray.get_runtime_context().get_node_id()
            self.node_check(f"{ray.util.get_node_ip_address()} ({node_id[:8]})")
        _applied_setup_ids.add(self.setup_id)
