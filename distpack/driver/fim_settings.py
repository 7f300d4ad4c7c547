"""Resolves and validates the fill-in-the-middle settings of a job."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from distpack.config import FimConfig, JobConfig, PackingConfig, Source
from distpack.errors import DistpackError
from distpack.tokenizer.files import TokenizerFiles
from distpack.trainers.blueprint import TokenizerBlueprint
from distpack.trainers.options import SpecialToken

# Examples always leave this much space, so that the token cache is independent of --bos, --eos and
# --separator.
_RESERVED_BOUNDARY_TOKENS = 4
_MIN_FIM_LENGTH = 16
_DEFAULT_TOKENS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
# The letters of the prefix, suffix and middle tokens that published tokenizers use.
_USUAL_TOKEN_NAMES = (
    ("fimprefix", "fimsuffix", "fimmiddle"),  # StarCoder, Qwen, CodeGemma
    ("fimbegin", "fimhole", "fimend"),  # DeepSeek
    ("codeprefix", "codesuffix", "codemiddle"),  # GLM
    ("pre", "suf", "mid"),  # Code Llama
    ("prefix", "suffix", "middle"),  # Codestral
)


def _get_rate(packing: PackingConfig, source: Source) -> float:
    return packing.fim_rate if source.fim_rate is None else source.fim_rate


def _has_examples(packing: PackingConfig, sources: Sequence[Source]) -> bool:
    return any(_get_rate(packing, source) for source in sources)


def apply_fim_defaults(
    packing: PackingConfig,
    sources: Sequence[Source],
    earlier_settings: Iterable[Mapping[str, Any]] = (),
) -> PackingConfig:
    """Validate the settings that need no tokenizer, and return `packing` with its `fim_length`.

    `earlier_settings` are those of earlier phases. Their length is kept if it fits in a row, so
    that the cached tokens are reused.
    """
    if not _has_examples(packing, sources):
        has_rate = any(source.fim_rate is not None for source in sources) or packing.fim_rate
        has_settings = packing.fim_tokens or packing.fim_length
        if not has_rate and (has_settings or packing.fim_spm_rate != PackingConfig().fim_spm_rate):
            raise DistpackError(
                "--fim-spm-rate, --fim-tokens and --fim-length have no effect at --fim-rate 0. "
                "Pass a rate, such as --fim-rate 0.5, or omit them."
            )
        return packing
    if packing.strategy == "concat":
        raise DistpackError(
            "--strategy concat cuts sequences at the end of each row, but a fill-in-the-middle "
            "example must stay in one row. Choose another --strategy, or omit --fim-rate."
        )
    if packing.fim_tokens and (len(packing.fim_tokens), len(set(packing.fim_tokens))) != (3, 3):
        raise DistpackError(
            "--fim-tokens takes three different tokens, PREFIX SUFFIX MIDDLE, got "
            f"{list(packing.fim_tokens)}."
        )
    if not packing.has_rows:
        if packing.fim_length:
            raise DistpackError(
                f"--format {packing.format} writes whole documents, so each is one example. "
                "Omit --fim-length, or choose another format."
            )
        return packing
    assert packing.seq_len
    row_length = packing.seq_len - packing.seq_len % (packing.sequence_multiple or 1)
    earlier_lengths = filter(None, (settings.get("fim_length") for settings in earlier_settings))
    length = packing.fim_length or max(
        (length for length in earlier_lengths if length <= row_length), default=row_length
    )
    if length > row_length:
        raise DistpackError(
            f"--fim-length {length} exceeds the row length of {row_length} tokens. "
            "Decrease it, or omit it."
        )
    if length < _MIN_FIM_LENGTH:
        raise DistpackError(
            f"A fill-in-the-middle example needs at least {_MIN_FIM_LENGTH} tokens, got {length}. "
            f"Increase {'--fim-length' if packing.fim_length else '--seq-len'}."
        )
    return replace(packing, fim_length=length)


def _find_usual_tokens(tokens: Iterable[str]) -> tuple[str, ...]:
    tokens_by_name = {
        re.sub("[^a-z]", "", token.lower()): token for token in tokens if not token.isalpha()
    }
    for names in _USUAL_TOKEN_NAMES:
        if tokens_by_name.keys() >= set(names):
            return tuple(tokens_by_name[name] for name in names)
    return ()


def _add_special_tokens(blueprint: TokenizerBlueprint, tokens: list[str]) -> TokenizerBlueprint:
    new_tokens = tuple(map(SpecialToken, tokens))
    entries = [{"id": 0, **msgspec.to_builtins(token)} for token in new_tokens]
    options, spec = blueprint.options, blueprint.spec
    return dataclasses.replace(
        blueprint,
        options=replace(options, special_tokens=options.special_tokens + new_tokens),
        spec={**spec, "added_tokens": spec["added_tokens"] + entries},
    )


def add_fim_tokens(blueprint: TokenizerBlueprint, job: JobConfig) -> TokenizerBlueprint:
    """Return a blueprint that has the three tokens if `job` needs them, after its other ones."""
    packing = job.packing
    if not packing or not _has_examples(packing, job.sources):
        return blueprint
    tokens = [token.content for token in blueprint.options.special_tokens]
    fim_tokens = packing.fim_tokens or _find_usual_tokens(tokens) or _DEFAULT_TOKENS
    return _add_special_tokens(blueprint, [token for token in fim_tokens if token not in tokens])


def _resolve_tokens(
    added_tokens: list[str], packing: PackingConfig, eos_token: str | None
) -> tuple[str, ...]:
    """Return the prefix, suffix and middle tokens."""
    fim_tokens = packing.fim_tokens or _find_usual_tokens(added_tokens)
    missing_tokens = [token for token in fim_tokens if token not in added_tokens]
    if missing_tokens or not fim_tokens:
        cause = (
            f"--fim-tokens {missing_tokens[0]!r} is not an added token of this tokenizer"
            if missing_tokens
            else "--fim-rate needs three fill-in-the-middle tokens, and this tokenizer has none "
            f"with a usual name such as {_DEFAULT_TOKENS[0]}"
        )
        raise DistpackError(
            f"{cause}. Name three of its added tokens with --fim-tokens PREFIX SUFFIX MIDDLE (they "
            f"start with: {', '.join(added_tokens[:8]) or 'none'}), or train a tokenizer that has "
            "them, with distpack run or --special-tokens."
        )
    other_uses = {
        "--allow-markers": packing.allow_markers,
        "--bos, --eos or --separator": (packing.bos, packing.eos or eos_token, packing.separator),
    }
    for token in fim_tokens:
        for flag, other_tokens in other_uses.items():
            if token in other_tokens:
                raise DistpackError(
                    f"{token!r} is both a fill-in-the-middle token and a token of {flag}. "
                    "Choose other tokens for one of them."
                )
    return fim_tokens


def _list_rates(
    packing: PackingConfig, sources: Sequence[Source], tasks: Sequence[str]
) -> list[float]:
    rates = [_get_rate(packing, source) * (task == "text") for source, task in zip(sources, tasks)]
    for source, task in zip(sources, tasks):
        if task != "text" and (source.fim_rate or (_get_rate(packing, source) and not any(rates))):
            raise DistpackError(
                f"Fill-in-the-middle applies only to text, but source {source.name!r} has the "
                f"task {task}. Omit {'its fim_rate' if source.fim_rate else '--fim-rate'}."
            )
    return rates


def build_fim_configs(
    job: JobConfig, tasks: Sequence[str], tokenizer: TokenizerFiles | TokenizerBlueprint | None
) -> list[FimConfig | None]:
    """Return the settings of each source, given the task of each."""
    packing = job.packing
    if not packing or not tokenizer or not any(rates := _list_rates(packing, job.sources, tasks)):
        return [None] * len(tasks)
    is_special = {token["content"]: token["special"] for token in tokenizer.spec["added_tokens"]}
    tokens = _resolve_tokens(list(is_special), packing, tokenizer.config.get("eos_token"))
    max_length = packing.fim_length and packing.fim_length - _RESERVED_BOUNDARY_TOKENS
    # No text is encoded as a special token, so other sources then keep their cached tokens.
    plain_config = None if all(map(is_special.get, tokens)) else FimConfig(tokens)
    return [
        FimConfig(tokens, rate, packing.fim_spm_rate, job.input.seed, max_length)
        if rate
        else (plain_config if task == "text" else None)
        for rate, task in zip(rates, tasks)
    ]
