"""Driver processes for fault injection, which suspend themselves at given points."""

import os
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from typing import Self

# The CLI with reduced size limits, so that a few megabytes make many input splits, chunk groups
# and workers. Assigning to a renamed constant would have no effect, so each one must exist.
_SMALL_UNITS_PROGRAM = """
import sys
from distpack import cli
from distpack.corpus import files
from distpack.stages import word_distribution
from distpack.stages.curation import record_ids
from distpack.stages.pack import partitions
for module, name, value in (
    (files, "INPUT_SPLIT_BYTES", 100_000),
    (record_ids, "ID_RANGE_BITS", 7),
    (partitions, "GROUP_TOKENS", 50_000),
    (word_distribution, "WORDS_PER_WORKER", 2000),
    (word_distribution, "UNIGRAM_WORDS_PER_WORKER", 2000),
):
    if not hasattr(module, name):
        raise AttributeError(f"{module.__name__} has no {name}. Update benchmarks/faults.py.")
    setattr(module, name, value)
"""
SMALL_UNITS_COMMAND = [sys.executable, "-c", _SMALL_UNITS_PROGRAM + "sys.exit(cli.main())"]

# Its first argument lists `stage=fraction` pairs: the progress at which the driver suspends itself.
_SUSPENDING_PROGRAM = """
import contextlib, os, signal
from distpack.output import lease
from distpack.runtime.progress import Progress
assert lease.LEASE_TIMEOUT_SECONDS and lease.HEARTBEAT_INTERVAL_SECONDS
lease.LEASE_TIMEOUT_SECONDS, lease.HEARTBEAT_INTERVAL_SECONDS = 0.3, 0.1
fractions, track_stage = dict(pair.split("=") for pair in sys.argv[1].split()), Progress.track_stage

@contextlib.contextmanager
def track_and_suspend(self, name, total, unit):
    completed_count = 0

    def on_progress(step_count):
        nonlocal completed_count
        completed_count += step_count
        if name in fractions and completed_count >= float(fractions[name]) * total:
            del fractions[name]
            print("\\nsuspended", name, file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
        advance(step_count)

    with track_stage(self, name, total, unit) as advance:
        yield on_progress

Progress.track_stage = track_and_suspend
sys.exit(cli.main(sys.argv[2:]))
"""


class ForkedDriver:
    """The part of `Popen` that the benchmark uses. A fork keeps the kernels that are loaded."""

    def __init__(self, program: str, arguments: list[str]) -> None:
        read_descriptor, write_descriptor = os.pipe()
        sys.stdout.flush()
        self.pid, self.returncode = os.fork(), None
        if self.pid == 0:
            os.dup2(write_descriptor, sys.stderr.fileno())
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.argv = ["distpack", *arguments]
            try:
                exec(program, {})
            except SystemExit as exit_request:
                os._exit(exit_request.code)
            finally:
                traceback.print_exc()
                os._exit(1)
        os.close(write_descriptor)
        self.stderr = os.fdopen(read_descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stderr.close()
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def send_signal(self, signal_number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal_number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


type Driver = subprocess.Popen[str] | ForkedDriver


def start_driver(
    fractions: dict[str, float], arguments: list[str], ray_environment: dict[str, str] | None
) -> Driver:
    """Start the CLI. In each stage of `fractions`, it suspends itself at that much progress."""
    program = _SMALL_UNITS_PROGRAM + _SUSPENDING_PROGRAM
    pairs = " ".join(f"{stage}={fraction}" for stage, fraction in fractions.items())
    if ray_environment is None:
        return ForkedDriver(program, [pairs, *arguments, "--runner", "local"])
    return subprocess.Popen(
        [sys.executable, "-c", program, pairs, *arguments, "--runner", "ray"],
        env=os.environ | ray_environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
