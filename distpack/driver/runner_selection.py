"""Chooses between threads and Ray for one job.

Threads start at once but share the GIL. Ray's processes do not, but take seconds to start. Without
a cluster, `auto` picks Ray only if the time that threads would wait for the GIL is the longer.
docs/performance.md describes how the constants were measured.
"""

from collections import Counter
from contextlib import AbstractContextManager
from typing import NamedTuple

from distpack.driver.validation import ValidatedJob
from distpack.runtime.connection import connect_to_ray, has_cluster
from distpack.runtime.local_runner import LocalRunner
from distpack.runtime.resources import get_local_cpu_count
from distpack.runtime.runner import Runner
from distpack.tokenizer.encoder import build_encoder

_RAY_OVERHEAD_SECONDS = 15


class _PassCost(NamedTuple):
    """The cost of one pass over the input on one CPU, and the part of it that holds the GIL."""

    seconds_per_megabyte: float
    gil_fraction: float

    def estimate_gil_wait_seconds(self, megabytes: float, cpu_count: int) -> float:
        """Return how much longer `cpu_count` threads take than as many processes."""
        return megabytes * self.seconds_per_megabyte * max(self.gil_fraction - 1 / cpu_count, 0)


_COUNT_COST = _PassCost(0.01, 0.3)
_FALLBACK_ENCODER_COST = _PassCost(0.4, 1.0)
_PACK_COST_BY_TASK = {
    "text": _PassCost(0.02, 0.25),
    "tokens": _PassCost(0.03, 0.7),
    "chat": _PassCost(0.12, 1.0),
    "preference": _PassCost(0.12, 1.0),
}


def is_ray_faster(validated_job: ValidatedJob, cpu_count: int) -> bool:
    """Return whether a private Ray is estimated to finish before `cpu_count` threads."""
    job, tokenizer = validated_job.job, validated_job.tokenizer
    megabytes = validated_job.corpus.estimate_uncompressed_bytes() / 1e6
    cpu_count = min(cpu_count, len(validated_job.input_splits))

    def exceeds_ray_overhead(*costs: _PassCost) -> bool:
        wait_seconds = sum(cost.estimate_gil_wait_seconds(megabytes, cpu_count) for cost in costs)
        return wait_seconds > _RAY_OVERHEAD_SECONDS

    costs = [_COUNT_COST] if job.training else []
    if job.packing:  # each source counts in proportion to its size
        corpus, tasks, sizes = validated_job.corpus, validated_job.tasks, Counter[str]()
        for file, source_index in zip(corpus.files, corpus.file_source_indices):
            sizes[tasks[source_index]] += file.size
        for task, size in sizes.items():
            seconds, gil_fraction = _PACK_COST_BY_TASK[task]
            costs.append(_PassCost(seconds * size / max(sizes.total(), 1), gil_fraction))
    if exceeds_ray_overhead(*costs):
        return True
    # Building an encoder is slow, so it is done only where its type decides the result.
    return (
        tokenizer is not None
        and set(validated_job.tasks) != {"tokens"}
        and exceeds_ray_overhead(_FALLBACK_ENCODER_COST)
        and build_encoder(tokenizer.spec).fallback_reason is not None
    )


def open_runner(validated_job: ValidatedJob) -> AbstractContextManager[Runner]:
    execution = validated_job.job.execution
    use_ray = execution.runner == "ray"
    if execution.runner == "auto":
        cpu_count = get_local_cpu_count(execution.workers)
        use_ray = has_cluster() or is_ray_faster(validated_job, cpu_count)
    return connect_to_ray(execution.workers) if use_ray else LocalRunner(execution.workers)
