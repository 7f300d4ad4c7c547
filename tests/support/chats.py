"""Applies published chat templates to a small tokenizer, because their models are gated."""

import re
from pathlib import Path

import trl
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from support.jobs import load_backend_tokenizer

TEMPLATE_DIRECTORY = Path(trl.__file__).parent / "chat_templates"
BOS_AND_EOS_TOKENS = {
    "llama3": ("<|begin_of_text|>", "<|eot_id|>"),
    "qwen": (None, "<|im_end|>"),
    "gemma": ("<bos>", "<eos>"),
    "phi3": ("<s>", "<|endoftext|>"),
    "gptoss": ("<|startoftext|>", "<|return|>"),
    "deepseek": ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
}


def read_template(name):
    return (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text("utf-8")


def build_chat_tokenizer(base_directory, name, output_directory):
    backend_tokenizer, source = load_backend_tokenizer(base_directory), read_template(name)
    backend_tokenizer.encode_special_tokens = False
    control_tokens = sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>|<\w+_of_turn>", source)))
    backend_tokenizer.add_special_tokens(
        [AddedToken(text, rstrip=name == "phi3_5") for text in control_tokens]
    )
    tags = sorted(set(re.findall(r"</?(?:think|tool_call|tool_response)>", source)))
    backend_tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    bos, eos = next(
        tokens for family, tokens in BOS_AND_EOS_TOKENS.items() if name.startswith(family)
    )
    hf_tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend_tokenizer, bos_token=bos, eos_token=eos, chat_template=source
    )
    hf_tokenizer.save_pretrained(output_directory)
    return hf_tokenizer


def build_chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": content} for role, content in zip(roles, contents)]
