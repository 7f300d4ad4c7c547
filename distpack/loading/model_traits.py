"""What a collator needs to know about a model, as a small value that can be pickled."""

from dataclasses import dataclass, field
from typing import Any

from distpack.errors import DistpackError
from distpack.loading.attention_masks import AttentionPattern

_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_POSITION_TABLE_NAMES = {"wpe", "position_embeddings", "positions_embed", "embed_positions"}

# A model whose config sets one of these is padded without a probe, for the reason given.
_COLUMN_DEPENDENT = "attention depends on where a sequence lies in a long row"
_UNPROBEABLE_ATTRIBUTES = {
    "attention_window": _COLUMN_DEPENDENT,  # Longformer
    "attn_temperature_tuning": _COLUMN_DEPENDENT,  # Llama 4
    "index_topk": _COLUMN_DEPENDENT,  # DeepSeek's sparse attention
    "index_topk_blocks": _COLUMN_DEPENDENT,
    "keep_window_size": _COLUMN_DEPENDENT,  # Doge
    "lsh_attn_chunk_length": _COLUMN_DEPENDENT,  # Reformer
    "window_size": _COLUMN_DEPENDENT,  # GPT-Neo
    "rescale_every": "evaluation mode rescales the weights in place",  # RWKV
}


@dataclass(frozen=True)
class ModelTraits:
    """The defaults describe an unknown model."""

    attention_implementation: str = ""
    mask_dtype: Any = None
    patterns: dict[str, AttentionPattern] = field(
        default_factory=lambda: {"full_attention": AttentionPattern()}
    )
    has_recurrent_layers: bool = False  # state-space, linear-attention or convolution layers
    unprobeable_reason: str | None = None
    position_offset: int = 0
    unpositioned_token_id: int | None = None  # RoBERTa gives its pad token no position
    position_limit: int | None = None  # padding must not count beyond this
    has_position_table: bool = False  # if so, no sequence may exceed `position_limit`
    vocab_size: int | None = None  # the rows of the input embedding
    # The probe measures the following three.
    is_causal: bool | None = None
    shifts_labels: bool = True
    uses_num_items_in_batch: bool = False


def find_transformers_model(model: Any) -> Any:
    """Return the outermost transformers model inside any wrappers."""
    modules = model.modules() if callable(getattr(model, "modules", None)) else ()
    for module in modules:
        # Wrappers forward attribute access, so only the instance's own attributes count.
        has_config = hasattr(vars(module).get("config"), "get_text_config")
        if has_config and hasattr(type(module), "get_input_embeddings"):
            return module
    raise DistpackError(
        f"model must be a transformers model or a wrapper of one, got {model!r:.80}. For any other "
        "model, omit it and name the layout with attention=."
    )


def _get_layer_types(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


def has_recurrent_layers(model: Any) -> bool:
    layer_types = _get_layer_types(model.config.get_text_config())
    return bool(getattr(model, "_is_stateful", False) or layer_types - _ATTENTION_LAYER_TYPES)


def read_attention_patterns(config: Any) -> dict[str, AttentionPattern]:
    """Return the pattern of each layer type that the model has."""
    window = getattr(config, "sliding_window", None)
    chunk_size = getattr(config, "attention_chunk_size", None)
    patterns = {
        "full_attention": AttentionPattern(),
        "sliding_attention": AttentionPattern(sliding_window=window),
        "chunked_attention": AttentionPattern(chunk_size=chunk_size),
    }
    layer_types = _get_layer_types(config)
    used_patterns = {name: pattern for name, pattern in patterns.items() if name in layer_types}
    return used_patterns or {"full_attention": AttentionPattern(window, chunk_size)}


def _find_unpositioned_token_id(model: Any) -> int | None:
    """Return the padding index that RoBERTa and its relatives count their positions from."""
    for module in model.modules():
        padding_index = getattr(module, "padding_idx", None)
        table = getattr(module, "position_embeddings", None)
        if padding_index is not None and getattr(table, "padding_idx", None) == padding_index:
            return padding_index
    return None


def _has_position_table(model: Any) -> bool:
    """Whether positions index an embedding beside the tokens', unlike RoPE, ALiBi or sinusoids."""
    token_table = model.get_input_embeddings()
    return any(
        name in _POSITION_TABLE_NAMES and hasattr(child, "num_embeddings")
        for module in model.modules()
        if token_table in module.children()
        for name, child in module.named_children()
    )


def _find_unprobeable_reason(model: Any, config: Any) -> str | None:
    if any(vars(module).get("attention_type") == "block_sparse" for module in model.modules()):
        return "a short input would permanently turn off its block-sparse attention"  # BigBird
    for name, reason in _UNPROBEABLE_ATTRIBUTES.items():
        if getattr(config, name, None):
            return f"with config.{name}, {reason}"
    return None


def read_model_traits(model: Any) -> ModelTraits:
    """Return the traits that follow from the config and modules of a transformers model."""
    config = model.config.get_text_config()
    unpositioned_token_id = _find_unpositioned_token_id(model)
    position_offset = 0 if unpositioned_token_id is None else unpositioned_token_id + 1
    # Beyond the original length, LongRoPE rescales the positions of the whole batch.
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    max_positions = rope_parameters.get("original_max_position_embeddings")
    max_positions = max_positions or getattr(config, "max_position_embeddings", None) or 0
    return ModelTraits(
        attention_implementation=config._attn_implementation or "eager",
        mask_dtype=model.dtype,
        patterns=read_attention_patterns(config),
        has_recurrent_layers=has_recurrent_layers(model),
        unprobeable_reason=_find_unprobeable_reason(model, config),
        position_offset=position_offset,
        unpositioned_token_id=unpositioned_token_id,
        position_limit=max_positions - position_offset if max_positions > 0 else None,
        has_position_table=_has_position_table(model),
        vocab_size=getattr(model.get_input_embeddings(), "num_embeddings", None),
    )
