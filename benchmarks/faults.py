"""Injects faults into jobs at seeded points, and compares every output with a fault-free one.

The driver suspends itself once in each stage, a fault is injected, and the driver continues. A job
may stop only with an error that names the fault. It is then run again until it finishes.
"""

import argparse
import errno
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

import distpack
from benchmarks.fault_drivers import Driver, start_driver
from benchmarks.servers import Cluster, use_loopback_environment

STAGES = ("count", "train", "encode", "scatter", "pack")
LOCAL_FAULTS = ("driver", "bit-flip", "input-change", "suspension", "full-disk")
RAY_FAULTS = ("worker", "node")
_EXPECTED_ERRORS = {
    "input-change": ("changed while the job was running",),
    "suspension": ("Another job took over",),
    "full-disk": ("The disk is full", "The disk is too full"),
}
_WORKER_SEARCH_TIMEOUT_SECONDS = 4
_MAX_DISK_BYTES = 1 << 30


def read_deterministic_files(output_directory: Path) -> dict[str, bytes]:
    """Return the bytes of every file that must not depend on how the job ran, by relative path."""
    return {
        str(path.relative_to(output_directory)): path.read_bytes()
        for path in sorted(output_directory.rglob("*"))
        if path.is_file() and path.name not in ("run.json", "report.html")
    }


def _get_process_titles(stage: str) -> tuple[str, ...]:
    """Return the prefixes of the titles that Ray gives to the processes that run `stage`."""
    from distpack.runtime import ray_runner

    # Attribute access, unlike a string literal, fails if the class or function is renamed.
    if stage in ("count", "train"):
        return (f"ray::{ray_runner.RayWorkerActor.__name__}",)
    return f"ray::{ray_runner._run_task.__name__}", "ray::MapBatches"


def _kill_worker(cluster: Cluster, titles: tuple[str, ...], rng: random.Random) -> bool:
    """Kill a process with one of `titles`. Return False if none appears before the timeout."""
    deadline = time.monotonic() + _WORKER_SEARCH_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(psutil.Error):
            busy_workers = [
                process
                for process in cluster.list_worker_processes()
                if " ".join(process.cmdline()).startswith(titles)
            ]
            if busy_workers:
                rng.choice(busy_workers).kill()
                return True
        time.sleep(0.005)
    return False


def _flip_bit(path: Path, rng: random.Random) -> None:
    with path.open("r+b") as file:
        offset = rng.randrange(path.stat().st_size)
        byte = os.pread(file.fileno(), 1, offset)[0] ^ 1 << rng.randrange(8)
        os.pwrite(file.fileno(), bytes([byte]), offset)


def _rewrite_keeping_times(path: Path, data: bytes) -> None:
    status = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _fill_disk(path: Path) -> None:
    if shutil.disk_usage(path.parent).total > _MAX_DISK_BYTES:
        raise ValueError(f"{path.parent} must be on a file system of at most 1 GiB.")
    with path.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 16))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


class FaultyJob:
    """Runs `arguments` with `-o output`, on `cluster` or else on the local runner.

    After a suspension, the output is that of the successor, which adds `SUCCESSOR_ARGUMENTS`.
    """

    SUCCESSOR_ARGUMENTS = ("--seed", 1, "--overwrite")

    def __init__(
        self,
        cluster: Cluster | None,
        arguments: Sequence[object],
        output: Path,
        rng: random.Random,
        input_paths: Sequence[Path] = (),
    ) -> None:
        self._cluster, self._output, self._rng = cluster, output, rng
        self._arguments = [*arguments, "-o", output]
        self._input_paths = input_paths
        self._undo_stack = ExitStack()
        self.injected_faults: list[tuple[str, str]] = []
        self.error_count = 0

    def _start_driver(self, stages: Sequence[str], *arguments: object) -> Driver:
        fractions = {stage: 0.8 * self._rng.random() for stage in stages}
        environment = self._cluster.environment if self._cluster else None
        return start_driver(fractions, list(map(str, [*self._arguments, *arguments])), environment)

    def run_without_faults(self, *arguments: object) -> None:
        with self._start_driver([], *arguments) as driver:
            log = "".join(driver.stderr or ())
        if driver.returncode:
            raise RuntimeError(f"The job failed after {self.injected_faults}:\n{log}")

    def _flip_random_bit(self, driver: Driver) -> bool:
        paths_by_type: dict[tuple[bool, str], list[Path]] = {}
        for path in sorted(self._output.rglob("*")):
            is_old_output = (
                self._output / "manifest.json"
            ).exists() and ".distpack" not in path.parts
            with suppress(FileNotFoundError):
                is_transient = not {"staging", "claims"}.isdisjoint(path.parts)
                if path.is_file() and path.stat().st_size and not (is_transient or is_old_output):
                    paths_by_type.setdefault(("shards" in path.parts, path.suffix), []).append(path)
        if not paths_by_type:
            return False
        path = self._rng.choice(self._rng.choice(list(paths_by_type.values())))
        _flip_bit(path, self._rng)
        if path.parent.name == "data":  # only a resumed job reads a shard back
            driver.kill()
        return True

    def _inject_fault(self, driver: Driver, stage: str, fault: str) -> bool:
        """Inject `fault` while `driver` is suspended. Return False if it has no target."""
        rng, cluster = self._rng, self._cluster
        match fault:
            case "driver":
                driver.kill()
            case "bit-flip":
                return self._flip_random_bit(driver)
            case "input-change":
                data = (path := rng.choice(self._input_paths)).read_bytes()
                self._undo_stack.callback(_rewrite_keeping_times, path, data)
                middle = data[4096:-4096].replace(b" the ", b" teh ")
                _rewrite_keeping_times(path, data[:4096] + middle + data[-4096:])
            case "suspension":
                self.run_without_faults(*self.SUCCESSOR_ARGUMENTS)
            case "full-disk":
                self._undo_stack.callback((filler := self._output.with_name("filler")).unlink)
                _fill_disk(filler)
            case "node" if cluster:
                driver.send_signal(signal.SIGCONT)
                cluster.replace_node(rng.randrange(len(cluster.nodes)))
            case "worker" if cluster:
                titles = _get_process_titles(stage)
                driver.send_signal(signal.SIGCONT)
                return _kill_worker(cluster, titles, rng)
            case _:
                raise ValueError(f"fault {fault!r} is unknown, or needs a cluster")
        return True

    def _run_driver(self, pending_faults: dict[str, str]) -> bool:
        """Run one driver process. Return whether the output is finished."""
        faults, log = [], ""
        with self._undo_stack, self._start_driver(list(pending_faults)) as driver:
            try:
                for line in driver.stderr or ():
                    log += line
                    if line.startswith("suspended "):
                        os.waitid(os.P_PID, driver.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                        self._undo_stack.close()
                        stage = line.split()[1]
                        fault = pending_faults.pop(stage)
                        if "suspension" not in faults and self._inject_fault(driver, stage, fault):
                            faults.append(fault)
                            self.injected_faults.append((stage, fault))
                        driver.send_signal(signal.SIGCONT)
            except BaseException:
                driver.kill()
                raise
        expected_errors = [error for fault in faults for error in _EXPECTED_ERRORS.get(fault, ())]
        has_named_cause = any(error in log.splitlines()[-1] for error in expected_errors)
        self.error_count += driver.returncode == 1
        if "Traceback" in log or not (driver.returncode in (0, -signal.SIGKILL) or has_named_cause):
            raise RuntimeError(f"The driver failed after {self.injected_faults}:\n{log}")
        return driver.returncode == 0 or "suspension" in faults

    def run_with_faults(self, faults: dict[str, str]) -> None:
        """Run the job until it finishes, injecting `faults[stage]` once in each listed stage."""
        pending_faults, had_output = dict(faults), (self._output / "manifest.json").exists()
        while not self._run_driver(pending_faults):
            if had_output and (problems := distpack.verify(self._output)):
                raise RuntimeError(f"{self.injected_faults} damaged the old output: {problems}")


def run_fault_injection(
    corpus: Path, cluster: Cluster | None, min_fault_count: int, disk: Path | None, seed: int
) -> None:
    rng, fault_counts = random.Random(seed), Counter[tuple[str, str]]()
    fault_names = [fault for fault in LOCAL_FAULTS if disk or fault != "full-disk"]
    fault_names += RAY_FAULTS if cluster else ()
    # A suspension ends its run, so it is rarer in order to leave faults for the later stages.
    weights = [0.3 if fault == "suspension" else 1 for fault in fault_names]
    run_count = error_count = 0
    with (
        tempfile.TemporaryDirectory() as root,
        tempfile.TemporaryDirectory(dir=disk) as output_root,
    ):
        inputs, output = shutil.copytree(corpus, Path(root, "in")), Path(output_root, "out")
        input_paths = sorted(path for path in inputs.iterdir() if path.stat().st_size > 8192)
        while fault_counts.total() < min_fault_count:
            model = "unigram" if run_count % 8 == 7 else "bpe"
            arguments = ["run", inputs, "--model", model, "--vocab-size", 400, "--seq-len", 1024]
            arguments += ["--shard-tokens", "20k", "--validation", 0.02]
            clean_output, successor_output = Path(root, model), Path(root, f"{model}-successor")
            if not clean_output.exists():
                # This loads the kernels, once for all forked drivers.
                settings = {"model": model, "vocab_size": 400, "seq_len": 1024, "validation": 0.02}
                distpack.run(
                    inputs, Path(root, f"{model}-warm-up"), **settings, runner="local", quiet=True
                )
                FaultyJob(None, arguments, clean_output, rng).run_without_faults()
                successor = FaultyJob(None, arguments, successor_output, rng)
                successor.run_without_faults(*FaultyJob.SUCCESSOR_ARGUMENTS)
            if run_count % 3 == 2:
                shutil.copytree(successor_output, output)
                arguments.append("--overwrite")
            job = FaultyJob(cluster, arguments, output, rng, input_paths)
            job.run_with_faults(dict(zip(STAGES, rng.choices(fault_names, weights, k=len(STAGES)))))
            has_successor = any(fault == "suspension" for _, fault in job.injected_faults)
            expected_files = read_deterministic_files(
                successor_output if has_successor else clean_output
            )
            actual_files = read_deterministic_files(output)
            if paths := {path for path, _ in actual_files.items() ^ expected_files.items()}:
                raise RuntimeError(f"After {job.injected_faults}, {sorted(paths)} differ.")
            shutil.rmtree(output)
            fault_counts.update(job.injected_faults)
            run_count, error_count = run_count + 1, error_count + job.error_count
            print(f"run {run_count}: identical, total faults: {fault_counts.total()}", flush=True)
    for stage in STAGES:
        print(stage, {fault: fault_counts[stage, fault] for fault in fault_names})
    print(f"{error_count} drivers stopped with an error that named the fault.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a directory of uncompressed text files")
    parser.add_argument("--runner", choices=["local", "ray"], default="local")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--disk", type=Path, help="a file system of at most 1 GiB, to be filled")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with use_loopback_environment(), ExitStack() as stack:
        cluster = stack.enter_context(Cluster(0, 1, 1)) if options.runner == "ray" else None
        run_fault_injection(options.corpus, cluster, options.faults, options.disk, options.seed)
