"""The blueprints of SuperBPE and parity-aware BPE, which add their settings to that of BPE."""

from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from distpack import storage
from distpack.config import JobConfig, Source, TrainingConfig, format_flag
from distpack.errors import DistpackError
from distpack.tokenizer.files import Json
from distpack.tokenizer.pre_tokenization.patterns import limit_digits
from distpack.tokenizer.pre_tokenization.pipeline import build_partial_tokenizer
from distpack.trainers.blueprint import TokenizerBlueprint, build_blueprint
from distpack.trainers.default_pipeline import build_byte_level_pre_tokenizer
from distpack.trainers.options import BpeOptions, ParityOptions
from distpack.trainers.parallel_text import read_parallel_texts

SUPERWORD_PATTERN = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"
_WORD_WITH_TWO_MARKS = "में"
_MODELS_BY_SETTING = {
    **dict.fromkeys(("transition_size", "superword_sample"), "superbpe"),
    **dict.fromkeys(
        ("global_merges", "parity_variant", "parity_window_size", "parity_alpha"), "parity-bpe"
    ),
}


@dataclass(frozen=True, kw_only=True)
class SuperBpeBlueprint(TokenizerBlueprint):
    """`spec` has the pre-tokenizer of the second stage. `subword_pipeline` is the first stage's."""

    subword_pipeline: Json
    transition_size: int
    sample_bytes: int


@dataclass(frozen=True, kw_only=True)
class ParityBlueprint(TokenizerBlueprint):
    parity: ParityOptions


def _build_superword_pre_tokenizer(subword_spec: Json, max_digits: int | None) -> Json:
    """Return SuperBPE's split, with the first stage's treatment of digits and combining marks."""
    pre_tokenizer = build_partial_tokenizer(
        pre_tokenizer=subword_spec["pre_tokenizer"]
    ).pre_tokenizer
    digit_count = max(end - start for _, (start, end) in pre_tokenizer.pre_tokenize_str("123"))
    pattern = limit_digits(SUPERWORD_PATTERN, max_digits or digit_count)
    if len(pre_tokenizer.pre_tokenize_str(_WORD_WITH_TWO_MARKS)) == 1:
        # Otherwise two marks count as punctuation, which cuts the words of Indic scripts.
        pattern = pattern.replace(r"\p{L}", r"\p{L}\p{M}")
    return msgspec.json.decode(build_byte_level_pre_tokenizer(pattern).__getstate__())


def _resolve_transition_size(blueprint: TokenizerBlueprint, transition_size: int | None) -> int:
    options, base_model = blueprint.options, blueprint.context.base_model
    assert isinstance(options, BpeOptions)
    initial_tokens = {*(base_model["vocab"] if base_model else options.initial_alphabet)}
    min_size = len(initial_tokens | {token.content for token in options.special_tokens})
    if transition_size is None:
        return max(options.vocab_size * 9 // 10, min_size)
    if not min_size <= transition_size < options.vocab_size:
        raise DistpackError(
            f"--transition-size {transition_size} must be at least the {min_size:,} tokens that "
            f"training starts with, and less than --vocab-size {options.vocab_size}. Change it, "
            "or omit it."
        )
    return transition_size


def _build_superbpe_blueprint(
    blueprint: TokenizerBlueprint, training: TrainingConfig
) -> SuperBpeBlueprint:
    spec, options, context = blueprint.spec, blueprint.options, blueprint.context
    assert isinstance(options, BpeOptions)
    if not context.byte_level or options.continuing_subword_prefix or options.end_of_word_suffix:
        raise DistpackError(
            "--model superbpe requires byte-level BPE, without affixes or limit_alphabet, but "
            "--like, --extend or --trainer specifies another kind. Use a byte-level tokenizer, or "
            "--model bpe."
        )
    # With `ignore_merges`, a word's ids would depend on whether it is a whole phrase.
    overrides = {"ignore_merges": False}
    spec = {
        **spec,
        "pre_tokenizer": _build_superword_pre_tokenizer(spec, training.max_digits),
        "model": spec["model"] | overrides,
    }
    return SuperBpeBlueprint(
        spec,
        blueprint.config,
        options,
        replace(context, base_model=context.base_model and context.base_model | overrides),
        subword_pipeline=blueprint.pipeline,
        transition_size=_resolve_transition_size(blueprint, training.transition_size),
        sample_bytes=training.superword_sample,
    )


def _build_parity_options(sources: tuple[Source, ...], training: TrainingConfig) -> ParityOptions:
    if len(sources) < 2:
        raise DistpackError(
            "--model parity-bpe balances languages, but the job has one source. List each "
            "language under sources in a job file, with parallel_text or parity_ratio."
        )
    uses_ratios = sources[0].parity_ratio is not None
    for source in sources:
        has_ratio, has_text = source.parity_ratio is not None, source.parallel_text is not None
        if has_ratio == has_text or has_ratio != uses_ratios:
            raise DistpackError(
                "--model parity-bpe requires either parallel_text for every source or "
                f"parity_ratio for every source, but source {source.name!r} has "
                f"parallel_text={source.parallel_text and storage.redact_uri(source.parallel_text)}"
                f" and parity_ratio={source.parity_ratio}. Give each source the same one."
            )
    return ParityOptions(
        ratios=[source.parity_ratio for source in sources if source.parity_ratio],
        parallel_texts=[] if uses_ratios else read_parallel_texts(sources),
        global_merges=training.global_merges,
        window_size=training.parity_window_size if training.parity_variant == "window" else None,
        alpha=training.parity_alpha,
    )


def _validate_variant_settings(sources: tuple[Source, ...], training: TrainingConfig) -> None:
    for name, model in _MODELS_BY_SETTING.items():
        if (value := getattr(training, name)) == getattr(TrainingConfig(), name):
            continue
        requirement = f"--model {model}" if training.model != model else None
        if name in ("parity_window_size", "parity_alpha") and training.parity_variant != "window":
            requirement = requirement or "--parity-variant window"
        if requirement:
            raise DistpackError(
                f"{format_flag(name)} {value} requires {requirement}. Add that, or omit "
                f"{format_flag(name)}."
            )
    for source in sources:
        if (source.parallel_text or source.parity_ratio) and training.model is None:
            raise DistpackError(
                f"Source {source.name!r} has parallel_text or parity_ratio, which only --model "
                "parity-bpe reads. Add that, or name another model with --model."
            )


def build_job_blueprint(job: JobConfig, eos: str | None) -> TokenizerBlueprint:
    """Return the blueprint of a job that trains. `eos` is its `--eos`, if it also packs."""
    training = job.training
    assert training
    _validate_variant_settings(job.sources, training)
    if training.model not in ("superbpe", "parity-bpe"):
        return build_blueprint(training, eos)
    blueprint = build_blueprint(replace(training, model="bpe"), eos)
    if training.model == "superbpe":
        return _build_superbpe_blueprint(blueprint, training)
    return ParityBlueprint(**vars(blueprint), parity=_build_parity_options(job.sources, training))
