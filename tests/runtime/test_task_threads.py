import threading

import pytest

from distpack.runtime.task_threads import map_in_order


def test_each_thread_has_its_own_worker_and_results_are_ordered():
    barrier, workers_by_thread = threading.Barrier(3, timeout=30), {}

    def double_item(worker, item):
        assert workers_by_thread.setdefault(threading.get_ident(), worker) is worker
        barrier.wait()
        return 2 * item

    results = map_in_order(double_item, ((item, 1) for item in range(30)), object(), object, 3)
    assert list(results) == list(range(0, 60, 2))
    assert len(set(workers_by_thread.values())) == 3


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(("divisor", "expected_error"), [(0, ZeroDivisionError), (1, EOFError)])
def test_first_exception_in_input_order_is_raised(thread_count, divisor, expected_error):
    def iter_items():
        yield divisor, 1
        raise EOFError

    with pytest.raises(expected_error):
        list(map_in_order(lambda _, item: 1 / item, iter_items(), object(), object, thread_count))


def test_read_ahead_is_bounded_and_closing_joins_the_threads():
    items, initial_threads = iter([(0, 1 << 20)] * 100), threading.enumerate()
    results = map_in_order(lambda _, item: item, items, object(), object, 2)
    next(results)
    results.close()
    assert len(list(items)) == 95
    assert set(threading.enumerate()) <= set(initial_threads)
