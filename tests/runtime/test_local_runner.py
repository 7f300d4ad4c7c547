import threading
import time

import pytest

from distpack.errors import DistpackError
from distpack.runtime import resources
from distpack.runtime.cancellation import raise_if_cancelled
from distpack.runtime.local_runner import LocalRunner


@pytest.fixture
def runner(monkeypatch):
    with LocalRunner() as local_runner:
        monkeypatch.setattr(local_runner, "get_cpu_count", lambda: 3)
        yield local_runner


def test_tasks_run_concurrently_and_share_no_context(runner):
    barrier, context = threading.Barrier(3, timeout=30), []

    def append_item(items, item):
        items.append(item)
        barrier.wait()
        return list(items)

    assert list(runner.map(append_item, context, "abc")) == [(0, ["a"]), (1, ["b"]), (2, ["c"])]
    assert context == []


def test_actor_calls_receive_copies_of_their_arguments(runner):
    items = []
    call = runner.submit_call(runner.start_actor(), lambda _, values: values.append(1), items)
    runner.get_result(call)
    assert items == []


def test_failed_task_cancels_and_joins_the_running_tasks(runner):
    barrier, finished_items = threading.Barrier(3, timeout=30), []

    def fail_or_loop(_, item):
        barrier.wait()
        if item == 0:
            raise DistpackError("invalid record")
        for _ in range(3000):
            raise_if_cancelled()
            time.sleep(0.01)
        finished_items.append(item)

    with pytest.raises(DistpackError, match="invalid record"):
        list(runner.map(fail_or_loop, None, range(3)))
    assert not finished_items
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("distpack")]


@pytest.mark.parametrize(("cpu_limit", "expected_count"), [("max 100000", 8), ("150000 100000", 2)])
def test_container_limits_cap_the_resources(tmp_path, monkeypatch, cpu_limit, expected_count):
    monkeypatch.setattr(resources, "_CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr("os.process_cpu_count", lambda: 8)
    (tmp_path / "cpu.max").write_text(cpu_limit)
    (tmp_path / "memory.max").write_text("1000\n")
    assert (LocalRunner().get_cpu_count(), LocalRunner().get_memory_bytes()) == (
        expected_count,
        1000,
    )
