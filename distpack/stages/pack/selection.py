"""Divides the token target of a source among its passes and chunk groups."""

from collections import Counter
from collections.abc import Iterator

from distpack.packing.continuation import LevelTotals
from distpack.stages.pack.partitions import DocumentPartition, MeasuredPartitions, PartitionStats


def _get_level_totals(stats: PartitionStats) -> LevelTotals:
    return stats.level_totals or LevelTotals(Counter({0: stats.token_count}), Counter())


def sum_level_totals(groups: MeasuredPartitions) -> LevelTotals:
    return LevelTotals.from_parts(_get_level_totals(stats) for _, stats in groups)


def iter_mixed_partitions(
    groups: MeasuredPartitions, token_target: int
) -> Iterator[DocumentPartition]:
    """Yield the partitions that sample `token_target` tokens from the chunk groups of one source.

    These are zero or more full passes, then a partial pass with proportional token quotas.
    """
    totals = sum_level_totals(groups)
    for epoch, level in totals.iter_passes():
        pass_tokens, start = totals.count_pass_tokens(level), 0
        for partition, stats in groups:
            token_quota = None
            if token_target < pass_tokens:
                end = start + _get_level_totals(stats).count_pass_tokens(level)
                token_quota = end * token_target // pass_tokens
                token_quota -= start * token_target // pass_tokens
                start = end
            yield partition._replace(epoch=epoch, level=level, token_quota=token_quota)
        token_target -= pass_tokens
        if token_target <= 0:
            return
