"""The options of the four trainers, with the names, defaults and JSON of `tokenizers` 0.23.

Job fingerprints include the serialized names and the order of the fields of every struct here.
"""

import re
import reprlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from distpack.errors import DistpackError
from distpack.tokenizer.files import BYTE_TOKENS, Json

_Size = Annotated[int, Meta(ge=1, le=1 << 24)]
_Count = Annotated[int, Meta(ge=0, lt=1 << 62)]


class SpecialToken(Struct, frozen=True):
    content: Annotated[str, Meta(min_length=1)]
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = True


class _CommonOptions(Struct, frozen=True, forbid_unknown_fields=True):
    vocab_size: _Size = 30000
    show_progress: bool = True
    special_tokens: tuple[SpecialToken, ...] = ()


class WordLevelOptions(_CommonOptions, frozen=True):
    min_frequency: _Count = 0


class BpeOptions(_CommonOptions, frozen=True):
    min_frequency: _Count = 0
    progress_format: str = "Indicatif"
    limit_alphabet: _Count | None = None
    initial_alphabet: tuple[str, ...] = ()
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    max_token_length: _Size | None = None


class WordPieceOptions(BpeOptions, frozen=True):
    continuing_subword_prefix: str | None = "##"


class UnigramOptions(_CommonOptions, frozen=True):
    vocab_size: _Size = 8000
    n_sub_iterations: _Size = 2
    shrinking_factor: Annotated[float, Meta(gt=0, lt=1)] = 0.75
    initial_alphabet: tuple[str, ...] = ()
    unk_token: str | None = None
    max_piece_length: Annotated[int, Meta(ge=1, le=255)] = 16
    seed_size: Annotated[int, Meta(ge=1, le=15_000_000)] = 1_000_000


type Options = BpeOptions | WordLevelOptions | UnigramOptions
OPTION_CLASSES: dict[str, type[Options]] = {
    "BpeTrainer": BpeOptions,
    "WordPieceTrainer": WordPieceOptions,
    "WordLevelTrainer": WordLevelOptions,
    "UnigramTrainer": UnigramOptions,
}


class ModelContext(Struct, frozen=True):
    """The properties of the enclosing tokenizer that affect training."""

    byte_level: bool = False
    byte_fallback: bool = False
    # False if the special tokens are inherited from another tokenizer.
    has_user_special_tokens: bool = field(default=True, name="own_specials")
    base_model: Json | None = field(default=None, name="extended")  # the model to extend

    @property
    def byte_tokens(self) -> list[str]:
        return list(BYTE_TOKENS) if self.byte_fallback else []


class ParityOptions(Struct, frozen=True):
    """The settings of parity-aware BPE. One of the two lists has an item for each language."""

    ratios: list[float]
    parallel_texts: list[list[str]]
    global_merges: int
    window_size: int | None  # None for the base variant
    alpha: float


def _convert_special_token(token: Any) -> Any:
    if isinstance(token, str):
        return {"content": token}
    if hasattr(token, "content"):
        fields = {name: getattr(token, name) for name in SpecialToken.__struct_fields__}
        # As in tokenizers, a trainer makes an AddedToken special.
        return fields if isinstance(token, SpecialToken) else {**fields, "special": True}
    return token


def _format_option_error(error: Exception, option_values: Json) -> str:
    """Return the message of `error`, with the value of the option that it names, if any."""
    match = re.search(r"at `\$\.(\w+)", str(error))
    if match is None:
        return str(error)
    return f"{error}, got {match[1]}={reprlib.repr(option_values[match[1]])}"


def build_options(trainer_name: str, option_values: Json) -> Options:
    option_values = dict(option_values)
    try:
        if "special_tokens" in option_values:
            option_values["special_tokens"] = [
                _convert_special_token(token) for token in option_values["special_tokens"]
            ]
        if "initial_alphabet" in option_values:
            option_values["initial_alphabet"] = sorted(
                {text[0] for text in option_values["initial_alphabet"] if text}
            )
        return msgspec.convert(option_values, OPTION_CLASSES[trainer_name])
    except (msgspec.ValidationError, TypeError) as error:
        option_names = ", ".join(OPTION_CLASSES[trainer_name].__struct_fields__)
        raise DistpackError(
            f"Invalid option for {trainer_name}: {_format_option_error(error, option_values)}. "
            f"Valid options: {option_names}."
        ) from None


def get_trainer_name(options: Options) -> str:
    return next(
        name for name, options_class in OPTION_CLASSES.items() if type(options) is options_class
    )


def encode_trainer_json(options: Options, word_counts: dict[str, int]) -> str:
    body = {**msgspec.to_builtins(options), "words": word_counts}
    if isinstance(options, WordPieceOptions):
        body = {"bpe_trainer": body}
    return msgspec.json.encode({get_trainer_name(options): body}).decode()


def decode_trainer_json(
    text: str | bytes, source_name: str = "The trainer's JSON"
) -> tuple[Options, dict[str, int]]:
    """Return the options and the word counts. `source_name` identifies `text` in errors."""
    try:
        text = text.decode("utf-8-sig") if isinstance(text, bytes) else text
        ((trainer_name, body),) = msgspec.json.decode(text, type=dict[str, Json]).items()
        body = dict(body.get("bpe_trainer", body))
        word_counts = msgspec.convert(body.pop("words", {}), dict[str, _Count])
        return build_options(trainer_name, body), word_counts
    except (ValueError, KeyError, TypeError) as error:
        raise DistpackError(
            f"{source_name} must be an object with exactly one of the keys "
            f"{', '.join(OPTION_CLASSES)} ({error})."
        ) from None
