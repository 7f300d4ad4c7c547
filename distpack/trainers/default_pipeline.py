"""Builds the normalizer, pre-tokenizer and decoder of a tokenizer that inherits none."""

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from distpack.config import TrainingConfig, format_flag
from distpack.errors import DistpackError
from distpack.tokenizer.files import Json
from distpack.tokenizer.pre_tokenization.patterns import (
    SPLIT_PATTERNS,
    build_digit_pattern,
    limit_digits,
)


def build_byte_level_pre_tokenizer(*patterns: str) -> pre_tokenizers.PreTokenizer:
    """Return a pre-tokenizer that isolates the matches of each pattern in turn."""
    splitters = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splitters, byte_level])


def _select_byte_level_pre_tokenizer(training: TrainingConfig) -> pre_tokenizers.PreTokenizer:
    max_digits = training.max_digits
    if training.split == "gpt2" and not max_digits:
        return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=True)
    if not training.split_pattern:
        pattern = SPLIT_PATTERNS[training.split or "default"]
        return build_byte_level_pre_tokenizer(limit_digits(pattern, max_digits))
    try:
        Regex(training.split_pattern)
    except Exception as error:  # `tokenizers` raises no subclass
        raise DistpackError(
            f"--split-pattern '{training.split_pattern}' is not a valid regular expression "
            f"({error}). Use the syntax of Oniguruma, and quote the pattern for the shell."
        ) from None
    digit_patterns = [build_digit_pattern(max_digits)] if max_digits else []
    return build_byte_level_pre_tokenizer(training.split_pattern, *digit_patterns)


def build_default_pipeline(
    model_type: str, training: TrainingConfig, option_values: Json
) -> Tokenizer:
    """Return a tokenizer with the default components for `model_type` and an empty model."""
    tokenizer = Tokenizer(models.BPE())
    pre_tokenizer: pre_tokenizers.PreTokenizer
    prefix = option_values.get("continuing_subword_prefix")
    suffix = option_values.get("end_of_word_suffix")
    limits_alphabet = option_values.get("limit_alphabet") is not None
    if model_type == "wordpiece":
        tokenizer.normalizer = normalizers.BertNormalizer()
        pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece(prefix or "##")
        control_tokens = [("[CLS]", 0), ("[SEP]", 0)]
        tokenizer.post_processor = processors.TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", control_tokens
        )
    elif model_type == "unigram":
        tokenizer.normalizer = normalizers.NFKC()
        pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    elif model_type == "wordlevel" or prefix or suffix or limits_alphabet:
        pre_tokenizer = pre_tokenizers.Whitespace()
        if prefix:
            tokenizer.decoder = decoders.WordPiece(prefix)
        elif suffix:
            tokenizer.decoder = decoders.BPEDecoder(str(suffix))
    else:
        tokenizer.pre_tokenizer = _select_byte_level_pre_tokenizer(training)
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer
    for name in ("split", "split_pattern"):
        if value := getattr(training, name):
            raise DistpackError(
                f"{format_flag(name)} {value} applies only to byte-level BPE, without affixes or "
                f"limit_alphabet. Omit {format_flag(name)}."
            )
    if training.max_digits:
        splitter = pre_tokenizers.Split(Regex(build_digit_pattern(training.max_digits)), "isolated")
        pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizer, splitter])
    tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer
