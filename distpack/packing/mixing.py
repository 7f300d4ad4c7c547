"""Converts the weights and epochs of the sources into a token target for each."""

from fractions import Fraction
from typing import NamedTuple

from distpack.config import PackingConfig, Source
from distpack.errors import DistpackError
from distpack.kernels.arithmetic import ceil_div


def is_mixed(sources: tuple[Source, ...], packing: PackingConfig) -> bool:
    has_amounts = any(source.weight or source.epochs for source in sources)
    return packing.format != "megatron" and bool(
        has_amounts or packing.token_budget or packing.after
    )


class SourceSize(NamedTuple):
    """The train tokens of a source."""

    token_count: int
    used_count: int  # by earlier phases, over all epochs
    remaining_count: int  # until the end of the current epoch


def _normalize(amounts: list[Fraction]) -> list[Fraction]:
    total = sum(amounts) or 1
    return [amount / total for amount in amounts]


def _compute_fixed_targets(sources: tuple[Source, ...], sizes: list[SourceSize]) -> list[Fraction]:
    return [
        Fraction(str(source.epochs or 0)) * size.token_count for source, size in zip(sources, sizes)
    ]


def _compute_shares(sources: tuple[Source, ...], sizes: list[SourceSize]) -> list[Fraction]:
    """Return each source's fraction of the tokens that no `epochs` setting determines."""
    return _normalize(
        [
            Fraction(0 if source.epochs else str(source.weight or size.remaining_count))
            for source, size in zip(sources, sizes)
        ]
    )


def _compute_exact_targets(
    sources: tuple[Source, ...], sizes: list[SourceSize], token_budget: int | None
) -> list[Fraction]:
    """Without a budget, use the smallest that includes the remaining tokens of every source."""
    fixed_targets, shares = _compute_fixed_targets(sources, sizes), _compute_shares(sources, sizes)
    if token_budget:
        shared_count = token_budget - sum(fixed_targets, Fraction())
    else:
        counts = (size.remaining_count / share for size, share in zip(sizes, shares) if share)
        shared_count = max(counts, default=Fraction())
    if shared_count <= 0 and token_budget:
        raise DistpackError(
            f"The sources with epochs have {round(sum(fixed_targets)):,} tokens, which leaves none "
            f"of --token-budget {token_budget} for the others. Increase it, or lower the epochs."
        )
    return [target + shared_count * share for target, share in zip(fixed_targets, shares)]


def compute_requested_fractions(
    sources: tuple[Source, ...], sizes: list[SourceSize], packing: PackingConfig
) -> list[Fraction]:
    """Return each source's fraction of the tokens of the mix."""
    return _normalize(_compute_exact_targets(sources, sizes, packing.token_budget))


def _build_repetition_error(
    sources: tuple[Source, ...], sizes: list[SourceSize], index: int, target: int, limit: float
) -> DistpackError:
    source, size = sources[index], sizes[index]
    total_count = size.used_count + target
    max_shared_count = min(
        (
            (other.token_count * Fraction(limit) - other.used_count) / share
            for other, share in zip(sizes, _compute_shares(sources, sizes))
            if share
        ),
        default=0,
    )
    remedy = "Lower its epochs" if source.epochs else "Lower its weight"
    if not source.epochs and max_shared_count >= 1:
        max_budget = int(max_shared_count + sum(_compute_fixed_targets(sources, sizes)))
        remedy += f", pass --token-budget {max_budget} or less"
    return DistpackError(
        f"The mix repeats source {source.name!r} {total_count / size.token_count:.3g} times"
        f"{', including the earlier phases' if size.used_count else ''}, which exceeds "
        f"--max-epochs {limit:g}. {remedy}, or pass "
        f"--max-epochs {ceil_div(total_count, size.token_count)}."
    )


def compute_token_targets(
    sources: tuple[Source, ...], sizes: list[SourceSize], packing: PackingConfig
) -> list[int]:
    """Return the number of tokens to sample from each source."""
    for source, size in zip(sources, sizes):
        if (source.weight or source.epochs) and not size.token_count:
            amount = f"weight {source.weight:g}" if source.weight else f"epochs {source.epochs:g}"
            raise DistpackError(f"Source {source.name!r} has {amount} but no tokens. Remove it.")
    targets = list(map(round, _compute_exact_targets(sources, sizes, packing.token_budget)))
    for index, (target, size) in enumerate(zip(targets, sizes)):
        if size.used_count + target > round(packing.max_epochs * size.token_count):
            raise _build_repetition_error(sources, sizes, index, target, packing.max_epochs)
    return targets
