"""Starts a cluster's workers while the driver imports its stages and lists the input."""

from collections.abc import Iterator
from contextlib import contextmanager

from distpack.config import JobConfig
from distpack.runtime.connection import connect_to_ray, has_cluster
from distpack.stages import COUNT_MODULE_NAME, ENCODE_MODULE_NAME


@contextmanager
def prestart_workers(job: JobConfig) -> Iterator[None]:
    """If `job` will use a running cluster, stay connected to it within the context."""
    execution = job.execution
    if execution.runner == "local" or execution.dry_run or not has_cluster():
        yield
        return
    with connect_to_ray(execution.workers) as runner:
        runner.start_worker_imports(COUNT_MODULE_NAME if job.training else ENCODE_MODULE_NAME)
        yield
