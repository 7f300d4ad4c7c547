"""Progress reporting on standard error: bars on a terminal, plain lines in a log."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOG_INTERVAL_SECONDS = 10
_HEALTH_CHECK_INTERVAL_SECONDS = 2
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)

# Takes the number of steps completed since the last call.
type ProgressCallback = Callable[[int], None]


def escape_control_characters(text: str) -> str:
    """Return `text` with backslash escapes for the characters that a terminal would interpret."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun`, in its regular plural unless `count` is 1: "1 row", "2 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Progress:
    """Reports the progress of a job's stages, and records their durations in `stage_seconds`."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self.stage_seconds: dict[str, float] = {}
        # Called periodically during a stage. It raises if the job must stop.
        self.health_check: Callable[[], None] = lambda: None

    def log_message(self, text: str) -> None:
        if not self._quiet:
            print(escape_control_characters(text), file=sys.stderr, flush=True)

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        elapsed_seconds = time.perf_counter() - start_time
        self.stage_seconds[name] = round(self.stage_seconds.get(name, 0) + elapsed_seconds, 3)

    @contextmanager
    def track_stage(self, name: str, total: int, unit: str) -> Iterator[ProgressCallback]:
        """Time and report a stage of `total` steps. `unit` is the singular noun for a step."""
        report = self._show_bar if sys.stderr.isatty() and not self._quiet else self._log_lines
        with self.time_stage(name), report(name, total, unit) as on_progress:
            next_check_time = 0.0

            def check_and_report(step_count: int) -> None:
                nonlocal next_check_time
                if time.monotonic() > next_check_time:
                    self.health_check()
                    next_check_time = time.monotonic() + _HEALTH_CHECK_INTERVAL_SECONDS
                on_progress(step_count)

            yield check_and_report

    @contextmanager
    def _show_bar(self, name: str, total: int, unit: str) -> Iterator[ProgressCallback]:
        from rich import console, progress

        with progress.Progress(
            "{task.description:8}",
            progress.BarColumn(),
            f"{{task.completed:,.0f}} of {format_count(total, unit)}",
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console.Console(stderr=True),
            refresh_per_second=4,
        ) as bar:
            task = bar.add_task(name, total=total)
            yield lambda step_count: bar.advance(task, step_count)

    @contextmanager
    def _log_lines(self, name: str, total: int, unit: str) -> Iterator[ProgressCallback]:
        completed_count = 0
        start_time = last_log_time = time.monotonic()

        def log_line() -> None:
            steps = f"{completed_count:,} of {format_count(total, unit)}"
            self.log_message(f"{name}: {steps}, {time.monotonic() - start_time:.1f} s")

        def on_progress(step_count: int) -> None:
            nonlocal completed_count, last_log_time
            completed_count += step_count
            if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                log_line()

        log_line()
        yield on_progress
        log_line()
