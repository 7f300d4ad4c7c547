import random
from concurrent.futures import wait
from functools import partial

from distpack.runtime.actor_pool import ActorPool
from distpack.runtime.local_runner import LocalRunner
from distpack.runtime.runner import ActorLostError


class RandomOrderRunner(LocalRunner):
    """Calls finish in a seeded order, and some actors are lost."""

    def __init__(self, seed):
        super().__init__()
        self.rng = random.Random(seed)
        self.remaining_loss_count = self.rng.randrange(8)

    def get_target_actor_count(self):
        return self.rng.randint(1, 6)

    def wait_for_calls(self, calls, timeout_seconds):
        wait(calls)
        return self.rng.sample(calls, self.rng.randint(0, len(calls)))

    def get_result(self, call):
        if self.remaining_loss_count and self.rng.random() < 0.2:
            self.remaining_loss_count -= 1
            raise ActorLostError
        return call.result()


class BatchingWorker:
    def __init__(self, batch_size):
        self.batch_size, self.items = batch_size, []

    def add(self, item):
        self.items.append(item)
        return self.flush() if len(self.items) == self.batch_size else None

    def flush(self):
        items, self.items = self.items, []
        return items


def test_map_with_flush_returns_each_item_once_in_any_order_of_events():
    for seed in range(1000):
        items, progress_steps = range(seed % 13), []
        create_worker = partial(BatchingWorker, 1 + seed % 5)
        with ActorPool(RandomOrderRunner(seed)) as pool:
            batches = list(pool.map_with_flush(create_worker, items, progress_steps.append))
        assert sorted(item for batch in batches for item in batch) == list(items)
        assert sum(progress_steps) == len(items)
