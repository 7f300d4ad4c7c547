"""Converts a vocabulary that has no `tokenizer.json`, with the converters of `transformers`.

The files are copied to a temporary directory under the names that `AutoTokenizer` looks for, so a
single file or a URI loads as a model directory does. No code from the source is copied or run.
"""

import json
import re
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers

from distpack.errors import DistpackError
from distpack.tokenizer.pre_tokenization.patterns import SPLIT_PATTERNS
from distpack.tokenizer.sources import CONFIG_FILE_NAMES, TokenizerSource, is_vocabulary_file

# The modules that convert each file, in the order in which a directory's files are preferred.
_REQUIRED_MODULES = {
    "tekken.json": ("transformers",),
    "tokenizer.model": ("transformers", "sentencepiece", "google.protobuf"),
    "tiktoken.model": ("transformers", "tiktoken"),
    "vocab.json": ("transformers",),
    "vocab.txt": ("transformers",),
}
# XLM-R, mBART, NLLB and CamemBERT name their model so, and each class renumbers its pieces.
_FAIRSEQ_FILE_NAME = "sentencepiece.bpe.model"
_TIKTOKEN_LINE_PATTERN = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
TIKTOKEN_SETTINGS_FILE_NAME = "tiktoken.json"
_TIKTOKEN_EOS = "<|endoftext|>"
# A tiktoken file stores neither its split pattern nor its EOS id. The published encodings differ
# in their number of ranks: r50k_base, p50k_base, cl100k_base, Qwen and o200k_base.
_TIKTOKEN_ENCODINGS = {
    50256: ("gpt2", 50256),
    50280: ("gpt2", 50256),
    100256: ("cl100k", 100257),
    151643: ("qwen2", 151643),
    199998: ("o200k", 199999),
}


def _get_standard_name(file_name: str, data: bytes) -> str:
    if file_name in ("vocab.txt", "vocab.json", "merges.txt"):
        return file_name
    if file_name.endswith(".json"):
        return "tekken.json"
    return "tiktoken.model" if _TIKTOKEN_LINE_PATTERN.match(data) else "tokenizer.model"


def _read_vocabulary_files(source: TokenizerSource) -> dict[str, bytes]:
    """Return the files of one vocabulary, by standard name. The first one determines the format."""
    selected_name = source.selected_file_name
    file_names = list(filter(is_vocabulary_file, source.list_file_names()))
    if selected_name:
        file_names = ["vocab.json" if selected_name == "merges.txt" else selected_name]
    files: dict[str, dict[str, bytes]] = {}
    for file_name in file_names:
        data = source.read_bytes(file_name) or b""
        files.setdefault(_get_standard_name(file_name, data), {})[file_name] = data
    name = next((name for name in _REQUIRED_MODULES if name in files), None)
    if name is None:
        raise DistpackError(
            f"Found no tokenizer.json for {source.display_name!r}, and no vocab.txt, vocab.json, "
            "SentencePiece, tiktoken or Tekken file. Pass such a file, a directory that contains "
            "one, or the id of a Hub model that has one."
        )
    if len(set(files[name].values())) > 1:
        raise DistpackError(
            f"The tokenizer {source.display_name!r} has several vocabularies: "
            f"{', '.join(files[name])}. Pass the path of one of them."
        )
    vocabulary_files = {name: next(iter(files[name].values()))}
    if name == "vocab.json":
        if (merges := source.read_bytes("merges.txt")) is None:
            raise DistpackError(
                f"The tokenizer {source.display_name!r} has a vocab.json but no merges.txt. Put "
                "both files in one directory, or pass a tokenizer.json if the model is not BPE."
            )
        vocabulary_files["merges.txt"] = merges
    return vocabulary_files


def _infer_class_settings(file_name: str, data: bytes) -> dict[str, Any]:
    """Return the `tokenizer_config.json` of a vocabulary whose files name no tokenizer class."""
    if file_name == "vocab.txt":
        tokens = data.decode().split()
        is_cased = any(re.fullmatch(r"(##)?[A-Z][a-z]*", token) for token in tokens)
        return {"tokenizer_class": "BertTokenizer", "do_lower_case": not is_cased}
    if file_name == "vocab.json":
        vocab = json.loads(data)
        if "Ġ" not in vocab or "a</w>" in vocab:
            raise ValueError("it is not byte-level BPE, and no tokenizer_class is specified")
        is_roberta = {"<s>", "</s>", "<mask>"} <= vocab.keys()
        return {"tokenizer_class": "RobertaTokenizer" if is_roberta else "GPT2Tokenizer"}
    roles = {"bos_token": "<s>", "eos_token": "</s>"} if file_name == "tekken.json" else {}
    return {"tokenizer_class": "TokenizersBackend", **roles}


def _complete_tiktoken_settings(tokenizer: Tokenizer, config: dict[str, Any]) -> Tokenizer:
    """Return `tokenizer` with the split pattern and the EOS token of its published encoding."""
    spec = json.loads(tokenizer.to_str())
    vocab = spec["model"]["vocab"]
    if len(vocab) not in _TIKTOKEN_ENCODINGS:
        return tokenizer
    split, eos_id = _TIKTOKEN_ENCODINGS[len(vocab)]
    if not spec["added_tokens"]:
        vocab |= {f"<|reserved_token_{index}|>": index for index in range(len(vocab), eos_id)}
        vocab[_TIKTOKEN_EOS] = eos_id
        config["eos_token"] = _TIKTOKEN_EOS
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(SPLIT_PATTERNS[split]), "isolated")
    return tokenizer


def _apply_exported_settings(
    tokenizer: Tokenizer, source: TokenizerSource, config: dict[str, Any]
) -> Tokenizer:
    """Return `tokenizer` with the pattern and the special tokens that `distpack export` saved."""
    spec, settings = json.loads(tokenizer.to_str()), source.read_config(TIKTOKEN_SETTINGS_FILE_NAME)
    try:
        spec["model"]["vocab"] |= settings["special_tokens"]
        tokenizer = Tokenizer.from_str(json.dumps(spec))
        tokenizer.add_special_tokens(list(settings["special_tokens"]))
        pattern = Regex(settings["pat_str"])
    except Exception as error:  # `tokenizers` raises no subclass
        raise source.build_read_error(TIKTOKEN_SETTINGS_FILE_NAME, repr(error)) from None
    tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(pattern, "removed", invert=True)
    config["eos_token"] = settings.get("eos_token")
    return tokenizer


def _load_with_transformers(files: dict[str, bytes]) -> Any:
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as directory:
        for file_name, data in files.items():
            Path(directory, file_name).write_bytes(data)
        return AutoTokenizer.from_pretrained(
            directory, trust_remote_code=False, mistral_format=False
        )


def convert_vocabulary(source: TokenizerSource, config: dict[str, Any]) -> Tokenizer:
    """Return the tokenizer that `AutoTokenizer` builds, and update `config` with its roles."""
    files = _read_vocabulary_files(source)
    file_name, data = next(iter(files.items()))
    if missing_modules := [name for name in _REQUIRED_MODULES[file_name] if not find_spec(name)]:
        raise DistpackError(
            f"The tokenizer {source.display_name!r} has no tokenizer.json, and converting it "
            f"requires {', '.join(missing_modules)}. Run: pip install 'distpack[convert]'"
        )
    files |= {name: text for name in CONFIG_FILE_NAMES if (text := source.read_bytes(name))}
    class_keys = {"tokenizer_class", "model_type"} & {*config, *source.read_config("config.json")}
    try:
        if not class_keys:
            settings = _infer_class_settings(file_name, data) | config
            files["tokenizer_config.json"] = json.dumps(settings).encode()
        converted = _load_with_transformers(files)
        if not converted.is_fast:
            raise ValueError(f"{type(converted).__name__} has no tokenizer.json form")
        is_fairseq_model = source.selected_file_name in (None, _FAIRSEQ_FILE_NAME) and (
            source.read_bytes(_FAIRSEQ_FILE_NAME) == data
        )
        if is_fairseq_model and type(converted).__name__ == "TokenizersBackend":
            raise ValueError(
                f"the ids of {_FAIRSEQ_FILE_NAME} depend on the model's own class, such as "
                "XLMRobertaTokenizer, and none is specified"
            )
        tokenizer = converted.backend_tokenizer
        # A class that finds none of its files builds a vocabulary of special tokens.
        if tokenizer.get_vocab_size() <= len(tokenizer.get_added_tokens_decoder()) + 1:
            raise ValueError(f"{type(converted).__name__} read no tokens from it")
    except Exception as error:  # the converters raise many unrelated types
        raise DistpackError(
            f"Cannot convert the vocabulary of {source.display_name!r} to a tokenizer.json: "
            f"{' '.join(str(error).split()).rstrip('.'):.300}. Check the file and the "
            "tokenizer_class in tokenizer_config.json, or pass a tokenizer.json."
        ) from None
    # The conversion has already added the declared tokens.
    config |= converted.special_tokens_map | {"added_tokens_decoder": {}}
    if file_name == "tiktoken.model" and source.read_bytes(TIKTOKEN_SETTINGS_FILE_NAME):
        return _apply_exported_settings(tokenizer, source, config)
    if file_name == "tiktoken.model":
        return _complete_tiktoken_settings(tokenizer, config)
    return tokenizer
