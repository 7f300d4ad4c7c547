"""Joins the Ray cluster that the environment names, or starts a private one on this machine."""

import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from distpack.errors import DistpackError
from distpack.kernels.cache import get_cache_directory
from distpack.runtime.resources import get_local_cpu_count

if TYPE_CHECKING:
    from distpack.runtime.ray_runner import RayRunner

# Ray reads the token once per process, so every private cluster of this process shares it.
_AUTH_TOKEN = secrets.token_hex(32)
_WARMUP_TIMEOUT_SECONDS = 10


def build_private_environment(home_directory: str) -> dict[str, str]:
    """Return variables under which Ray listens on loopback, requires a token and sends nothing."""
    # Without this file in its home directory, Ray's head queries cloud metadata addresses.
    Path(home_directory, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": home_directory,
        "DISTPACK_REAL_HOME": str(Path.home()),
        "DISTPACK_KERNEL_CACHE": str(get_cache_directory().parent),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray sends one last report to say that reports are off.
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        # Despite its name, this makes loopback the node's address on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _AUTH_TOKEN,
    }


def _start_private_cluster(max_workers: int | None, stack: ExitStack) -> None:
    from unittest.mock import patch

    home_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="distpack-"))
    stack.enter_context(patch.dict(os.environ, build_private_environment(home_directory)))
    import ray

    from distpack.runtime.ray_compat import force_loopback_address, keep_sigterm_handler

    stack.enter_context(force_loopback_address())
    stack.callback(ray.shutdown)
    with keep_sigterm_handler():
        ray.init(
            address="local",
            num_cpus=get_local_cpu_count(max_workers),
            include_dashboard=False,
            object_store_memory=512 << 20,  # bulk data goes through storage
            logging_level="ERROR",
            log_to_driver=False,
        )
    os.environ["HOME"] = os.environ["DISTPACK_REAL_HOME"]


def _join_cluster(address: str, stack: ExitStack) -> None:
    import ray

    from distpack.runtime.ray_compat import keep_sigterm_handler

    # With RAY_ADDRESS set to the dashboard, `ray job submit` still passes the GCS address on.
    if address.startswith("http") and "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:
        raise DistpackError(
            f"RAY_ADDRESS is {address}, a dashboard. Use ray job submit, or set it to HOST:6379."
        )
    stack.callback(ray.shutdown)
    try:
        with keep_sigterm_handler():
            ray.init(logging_level="ERROR", log_to_driver=False)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise DistpackError(
            f"Cannot join the Ray cluster at {address}: {str(error).splitlines()[0]} Check "
            "RAY_ADDRESS and RAY_AUTH_TOKEN, or unset RAY_ADDRESS to run on this machine."
        ) from None


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def has_cluster() -> bool:
    """Return whether this process is connected to Ray, or `RAY_ADDRESS` names a cluster."""
    return _is_connected() or os.environ.get("RAY_ADDRESS", "") not in ("", "local")


@contextmanager
def connect_to_ray(max_workers: int | None) -> Iterator[RayRunner]:
    """Yield a `RayRunner`. A connection that the caller has made is used and left open."""
    # Under `uv run`, Ray would upload the whole working directory.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    with ExitStack() as stack:
        is_private, owns_connection = not has_cluster(), not _is_connected()
        if is_private:
            _start_private_cluster(max_workers, stack)
        elif owns_connection:
            _join_cluster(os.environ["RAY_ADDRESS"], stack)
        from distpack.runtime.ray_compat import disable_auto_init
        from distpack.runtime.ray_runner import RayRunner

        runner = RayRunner(max_workers, is_distributed=not is_private)
        stack.callback(runner.join_warmup_thread, _WARMUP_TIMEOUT_SECONDS)
        try:
            yield runner
        except BaseException:
            # Ray Data's threads can outlive a failed job. After the shutdown, their next call
            # would start a cluster with Ray's defaults, which is not private.
            if owns_connection:
                disable_auto_init()
            raise
