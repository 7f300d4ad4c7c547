"""A Ray cluster and an S3 server on loopback, for the benchmarks and the tests."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from distpack.runtime.connection import build_private_environment

DISTPACK_COMMAND = [sys.executable, "-m", "distpack"]


@contextmanager
def use_loopback_environment() -> Iterator[None]:
    """Restrict Ray to loopback and disable telemetry. Enter this before importing Ray."""
    cache_directory = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    with tempfile.TemporaryDirectory(prefix="dp", ignore_cleanup_errors=True) as home_directory:
        variables = build_private_environment(home_directory) | {
            "DISTPACK_REAL_HOME": home_directory,
            "HF_HOME": os.environ.get("HF_HOME", f"{cache_directory}/huggingface"),
            "HF_DATASETS_CACHE": f"{home_directory}/datasets",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_TMPDIR": home_directory,
            "RAY_ADDRESS": "local",
        }
        with patch.dict(os.environ, variables):
            yield


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for_port(port: int) -> None:
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError(f"No server accepted a connection on port {port} within 60 seconds.")


class Cluster:
    """A Ray cluster on this machine. `cpu_counts` lists the head first, then each other node."""

    def __init__(self, *cpu_counts: int, dashboard: bool = False) -> None:
        from ray import cluster_utils

        self._ray_cluster = cluster_utils.Cluster()
        port = find_free_port()
        # By default, Ray takes twenty seconds to mark a node as dead.
        health_check_config = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        self.head = self.add_node(
            cpu_counts[0],
            include_dashboard=dashboard,
            dashboard_host="127.0.0.1",
            dashboard_port=port,
            _system_config=health_check_config,
        )
        self.nodes = [self.add_node(cpu_count) for cpu_count in cpu_counts[1:]]
        self.dashboard = f"http://127.0.0.1:{port}"
        self.environment = {"RAY_ADDRESS": self._ray_cluster.address}

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self._ray_cluster.shutdown()

    def add_node(self, cpu_count: int, **options: Any) -> Any:
        return self._ray_cluster.add_node(
            num_cpus=cpu_count, node_ip_address="127.0.0.1", **options
        )

    def replace_node(self, node_index: int, cpu_count: int = 1) -> None:
        """Kill `nodes[node_index]` without a graceful shutdown, and start a replacement."""
        self._ray_cluster.remove_node(self.nodes[node_index], allow_graceful=False)
        self.nodes[node_index] = self.add_node(cpu_count)

    def list_worker_processes(self) -> list[psutil.Process]:
        nodes = (self.head, *self.nodes)
        raylet_pids = (node.all_processes["raylet"][0].process.pid for node in nodes)
        return [child for pid in raylet_pids for child in psutil.Process(pid).children()]

    def start(
        self, *arguments: object, program: list[str] = DISTPACK_COMMAND, **options: Any
    ) -> subprocess.Popen[str]:
        """Start `distpack` as a driver on this cluster."""
        command, environment = [*program, *map(str, arguments)], os.environ | self.environment
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        return subprocess.Popen(command, env=environment, text=True, **pipes)

    def run(self, *arguments: object, **options: Any) -> str:
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate()
        if process.returncode:
            raise RuntimeError(stderr)
        return stdout


@contextmanager
def start_s3_server() -> Iterator[str]:
    """Start MinIO, or moto without it. Yield an empty bucket's URI, with `{}` for the path."""
    from pyarrow import fs

    port, secret = find_free_port(), secrets.token_hex(12)
    address = f"127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as data_directory:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        if minio := shutil.which("minio"):
            command = [minio, "server", data_directory, "--address", address]
        settings = {"ROOT_USER": "distpack", "ROOT_PASSWORD": secret}
        settings |= dict.fromkeys(("UPDATE", "BROWSER", "CALLHOME_ENABLE"), "off")
        environment = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
        discard_output: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=environment, **discard_output) as server:
            try:
                wait_for_port(port)
                options = f"endpoint_override={address}&scheme=http&region=us-east-1"
                uri = f"s3://distpack:{secret}@bucket/{{}}?{options}"
                creation_uri = uri.format("") + "&allow_bucket_creation=true"
                fs.FileSystem.from_uri(creation_uri)[0].create_dir("bucket")
                yield uri
            finally:
                server.kill()
