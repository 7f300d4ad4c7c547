"""Measures the wall-clock time and peak memory of whole processes."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.servers import DISTPACK_COMMAND, Cluster

OUTPUT_PLACEHOLDER = "OUT"
_MEMORY_POLL_SECONDS = 0.4

type Command = list[object]


class Measurement(NamedTuple):
    """`work_seconds` excludes start-up. Memory is the peak resident size of one process."""

    total_seconds: float
    work_seconds: float
    stage_seconds: dict[str, float]
    driver_memory_gb: float
    worker_memory_gb: float


def _read_peak_memory_gb(pid: int) -> float:
    with suppress(OSError, IndexError):  # the process has exited
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1e6
    return 0.0


def _list_worker_processes(driver_pid: int, cluster: Cluster | None) -> list[psutil.Process]:
    """Return the workers of `cluster`, or without one the descendants of the driver."""
    if cluster:
        return cluster.list_worker_processes()
    with suppress(psutil.Error):
        return psutil.Process(driver_pid).children(recursive=True)
    return []


def _wait_for_exit_time(process: subprocess.Popen[bytes]) -> float:
    process.wait()  # with a timeout, `wait` polls and can return 50 ms late
    return time.perf_counter()


def measure_command(command: Sequence[object], cluster: Cluster | None = None) -> Measurement:
    """Run `command`, with a new directory substituted for `OUTPUT_PLACEHOLDER`."""
    with tempfile.TemporaryDirectory() as output_directory, tempfile.TemporaryFile("w+") as log:
        arguments = [output_directory if arg == OUTPUT_PLACEHOLDER else str(arg) for arg in command]
        environment = os.environ | (cluster.environment if cluster else {})
        driver_memory_gb = worker_memory_gb = 0.0
        start_time = time.perf_counter()
        with (
            subprocess.Popen(arguments, env=environment, stdout=log, stderr=log) as process,
            ThreadPoolExecutor(1) as executor,
        ):
            exit_time = executor.submit(_wait_for_exit_time, process)
            while not exit_time.done():
                driver_memory_gb = max(driver_memory_gb, _read_peak_memory_gb(process.pid))
                for worker in _list_worker_processes(process.pid, cluster):
                    worker_memory_gb = max(worker_memory_gb, _read_peak_memory_gb(worker.pid))
                wait([exit_time], _MEMORY_POLL_SECONDS)
        total_seconds = exit_time.result() - start_time
        log.seek(0)
        if process.returncode:
            raise RuntimeError(f"{arguments} returned {process.returncode}:\n{log.read()[-3000:]}")
        run_path = Path(output_directory, "run.json")
        if run_path.exists():
            stage_seconds = json.loads(run_path.read_text())["seconds"]
            work_seconds = stage_seconds["total"] - stage_seconds["start"]
        else:  # a peer, whose last numeric line is its time without imports
            numeric_lines = [line for line in log if line.strip().replace(".", "").isdecimal()]
            stage_seconds = {}
            work_seconds = float(numeric_lines[-1]) if numeric_lines else total_seconds
    return Measurement(
        total_seconds, work_seconds, stage_seconds, driver_memory_gb, worker_memory_gb
    )


def build_distpack_command(subcommand: str, corpus: object, *options: object) -> Command:
    return [*DISTPACK_COMMAND, subcommand, corpus, "-o", OUTPUT_PLACEHOLDER, *options]


def aggregate_measurements(measurements: list[Measurement]) -> Measurement:
    """Return the median of each time and the maximum of each memory size."""
    total_seconds, work_seconds, stage_seconds, *memory_gb = zip(*measurements)
    stage_medians = {name: median(run[name] for run in stage_seconds) for name in stage_seconds[0]}
    return Measurement(
        median(total_seconds), median(work_seconds), stage_medians, *map(max, memory_gb)
    )


def replicate_corpus(corpus: Path, copy_count: int, output_directory: Path) -> Path:
    """Fill `output_directory` with `copy_count` symlinks to each file of `corpus`."""
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir(parents=True)
    for copy_index in range(copy_count):
        for path in corpus.iterdir():
            (output_directory / f"{copy_index:03}-{path.name}").symlink_to(path.resolve())
    return output_directory
