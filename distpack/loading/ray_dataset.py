"""The rows of a finished output as a Ray Data dataset."""

import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from distpack.formats.manifest import ShardInfo
from distpack.formats.shard_reader import iter_shard_batches
from distpack.loading.dataset import PackedDataset

if TYPE_CHECKING:
    import ray.data


def _read_shard(location: str, shard: ShardInfo) -> Iterator[pa.Table]:
    for batch in iter_shard_batches(location, shard):
        yield pa.Table.from_batches([batch])


def read_ray_dataset(output: str | os.PathLike[str], split: str = "train") -> ray.data.Dataset:
    """Open one split lazily with Ray Data, with one read task for each shard.

    Args:
        output: The directory or URI of a finished output. Every Ray node must be able to read it.
        split: `"train"` or `"validation"`.

    Returns:
        A dataset of unpadded rows with the stored columns. `Collator` accepts its batches.

    Raises:
        DistpackError: If the output is unfinished or has no rows in `split`.
    """
    dataset = PackedDataset(output, split)
    location, shards = dataset.location, dataset.shards

    import ray.data
    from ray.data.block import BlockMetadata

    class PackedDatasource(ray.data.Datasource):
        def estimate_inmemory_data_size(self) -> int:
            return sum(shard.size for shard in shards)

        def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[Any]:
            return [
                ray.data.ReadTask(
                    partial(_read_shard, location, shard),
                    BlockMetadata(
                        num_rows=shard.rows,
                        size_bytes=shard.size,
                        input_files=None,
                        exec_stats=None,
                    ),
                )
                for shard in shards
            ]

    return ray.data.read_datasource(PackedDatasource(), override_num_blocks=len(shards))
