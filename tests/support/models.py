"""Tiny transformers models with random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

VOCAB_SIZE = 700
_COMMON = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
# Windows are shorter than the test sequences, but longer than the probe's own window.
_WINDOW = {"sliding_window": 8}
_MIXED_WINDOW = {**_WINDOW, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
}

# Display name: (model type, config values that differ from the common ones).
CAUSAL_ARCHITECTURES = {
    "Llama": ("llama", {}),
    "GPT-2": ("gpt2", {}),
    "GPT-NeoX": ("gpt_neox", {}),
    "OPT": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
    "Falcon": ("falcon", {}),
    "Phi-3": ("phi3", _WINDOW),
    "Qwen2": ("qwen2", {}),
    "Qwen3": ("qwen3", {"head_dim": 8}),
    "OLMo 3": ("olmo3", _MIXED_WINDOW),
    "Mistral": ("mistral", _WINDOW),
    "Mixtral": ("mixtral", _WINDOW | _EXPERTS),
    "Gemma 2": ("gemma2", _MIXED_WINDOW | {"attn_implementation": "eager"}),
    "Gemma 3": ("gemma3_text", _MIXED_WINDOW),
    "gpt-oss": ("gpt_oss", _MIXED_WINDOW | _EXPERTS | {"max_position_embeddings": 131072}),
    "DeepSeek-V3": ("deepseek_v3", _LATENT_ATTENTION),
    "Llama 4": (
        "llama4_text",
        _EXPERTS
        | {"head_dim": 8, "intermediate_size_mlp": 64, "no_rope_layers": [1, 0]}
        | {"attention_chunk_size": 8, "floor_scale": 40},
    ),
    "GPT-Neo": ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 40}),
    "BLOOM": ("bloom", {}),
    "MPT": ("mpt", {}),
    "Qwen3.5": ("qwen3_5_text", _DELTA_NET),
    "LFM2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "Bamba": ("bamba", _MAMBA2 | {"attn_layer_indices": [1]}),
    "Mamba": ("mamba", {"state_size": 4}),
    "Mamba-2": (
        "mamba2",
        {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 16},
    ),
    "RWKV": ("rwkv", {}),
}
MASKED_ARCHITECTURES = {
    "BERT": ("bert", {}),
    "RoBERTa": ("roberta", {"pad_token_id": 1}),
    "XLM-RoBERTa": ("xlm-roberta", {"pad_token_id": 1}),
    "DistilBERT": ("distilbert", {"hidden_dim": 64}),
    "ELECTRA": ("electra", {"embedding_size": 32}),
    "DeBERTa-v2": ("deberta-v2", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "ModernBERT": (
        "modernbert",
        {"local_attention": 12, "global_attn_every_n_layers": 2}
        | {"cls_token_id": 2, "sep_token_id": 3},
    ),
}


def build_tiny_model(name="Llama", seed=0, **overrides):
    """Return a model of a listed architecture or of any causal model type, in evaluation mode."""
    model_type, values = (CAUSAL_ARCHITECTURES | MASKED_ARCHITECTURES).get(name, (name, {}))
    values = {"vocab_size": VOCAB_SIZE, **_COMMON, **values, **overrides}
    if model_type == "gpt_neo":
        values["num_layers"] = values.pop("num_hidden_layers")
    auto_class = AutoModelForMaskedLM if name in MASKED_ARCHITECTURES else AutoModelForCausalLM
    implementation = values.pop("attn_implementation", None)
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **values)
    return auto_class.from_config(config, attn_implementation=implementation).eval()
