"""Checks that every node sees the same files as the driver."""

from functools import partial

from distpack import storage
from distpack.errors import DistpackError
from distpack.runtime.runner import Runner


def _check_probes(paths_by_probe: dict[str, str], node_name: str) -> None:
    for probe_location, path in paths_by_probe.items():
        if storage.get_file_type(probe_location) is None:
            raise DistpackError(
                f"Node {node_name} cannot see {storage.redact_uri(path)}. Put it on a disk that "
                "every node mounts at that path, or in object storage (s3://, gs://)."
            )


def require_shared_paths(runner: Runner, paths_by_probe: dict[str, str]) -> None:
    """Make each present or future node raise unless it sees every key, a file under its value."""
    runner.set_node_check(partial(_check_probes, paths_by_probe))
