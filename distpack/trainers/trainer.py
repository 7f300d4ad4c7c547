"""The public trainer classes, which run the distributed algorithms in this process."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypedDict, Unpack

import msgspec
import numpy as np
from tokenizers import AddedToken
from tokenizers.models import Model

from distpack.errors import DistpackError
from distpack.kernels.ragged import Ragged
from distpack.runtime.progress import Progress
from distpack.tokenizer.pre_tokenization.pipeline import build_partial_tokenizer
from distpack.tokenizer.pre_tokenization.text_batch import Spans
from distpack.trainers.models import format_vocab_size_warning, train_model_in_process
from distpack.trainers.options import (
    OPTION_CLASSES,
    ModelContext,
    build_options,
    decode_trainer_json,
    encode_trainer_json,
    get_trainer_name,
)
from distpack.trainers.word_counts import WordCounter

_FEED_BATCH_SIZE = 1 << 16


# These give type checkers the keywords of each trainer. `options.py` has the defaults and ranges.
class _CommonKeywords(TypedDict, total=False):
    vocab_size: int
    show_progress: bool
    special_tokens: Sequence[str | AddedToken]


class _WordLevelKeywords(_CommonKeywords, total=False):
    min_frequency: int


class _BpeKeywords(_CommonKeywords, total=False):
    min_frequency: int
    progress_format: str
    limit_alphabet: int | None
    initial_alphabet: Iterable[str]
    continuing_subword_prefix: str | None
    end_of_word_suffix: str | None
    max_token_length: int | None


class _UnigramKeywords(_CommonKeywords, total=False):
    n_sub_iterations: int
    shrinking_factor: float
    initial_alphabet: Iterable[str]
    unk_token: str | None
    max_piece_length: int
    seed_size: int


class Trainer:
    """The base class of the trainers. Each keyword option is also a writable attribute."""

    _classes_by_name: ClassVar[dict[str, type[Trainer]]] = {}
    _trainer_name: ClassVar[str]
    _byte_fallback = False

    vocab_size: int
    show_progress: bool
    special_tokens: Sequence[str | AddedToken]  # always read as a list of `AddedToken`

    def __init_subclass__(cls) -> None:
        if cls.__name__ in OPTION_CLASSES:
            cls._trainer_name = cls.__name__
            Trainer._classes_by_name.setdefault(cls.__name__, cls)

    def __init__(self, **options: Any) -> None:
        self._options = build_options(self._trainer_name, options)
        self._counter = WordCounter()

    if not TYPE_CHECKING:  # otherwise type checkers accept any attribute name

        def __getattr__(self, name: str) -> Any:
            if name == "special_tokens":
                return self._build_added_tokens()
            if name.startswith("_"):
                raise AttributeError(name)
            value = getattr(self._options, name)
            return list(value) if isinstance(value, tuple) else value

        def __setattr__(self, name: str, value: Any) -> None:
            if not name.startswith("_"):
                option_values = {**msgspec.structs.asdict(self._options), name: value}
                name, value = "_options", build_options(self._trainer_name, option_values)
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Trainer.from_json, (self.to_json(),), {"_byte_fallback": self._byte_fallback}

    def _build_added_tokens(self) -> list[AddedToken]:
        tokens = self._options.special_tokens
        return [AddedToken(**msgspec.structs.asdict(token)) for token in tokens]

    def _add_words(self, words: Iterable[str], counts: np.ndarray | None = None) -> None:
        encoded_words = Ragged.from_bytes(list(map(str.encode, words)))
        self._counter.add(Spans.from_ragged(encoded_words), counts)

    def should_show_progress(self) -> bool:
        """Return the `show_progress` option."""
        return self._options.show_progress

    def feed(self, iterator: Iterable[str], process: Callable[[str], Iterable[str]]) -> None:
        """Count the words of some texts. Each call adds to the counts of earlier calls.

        Args:
            iterator: The texts.
            process: Splits one text into words, as `str.split` does. Empty words are ignored.
        """
        words = filter(None, (word for text in iterator for word in process(text)))
        for batch in batched(words, _FEED_BATCH_SIZE, strict=False):
            self._add_words(batch)

    def train(self) -> tuple[Model, list[AddedToken]]:
        """Train a model on the words fed so far. Warn if they yield under `vocab_size` tokens.

        Returns:
            A `tokenizers` model, and the special tokens to add to the tokenizer that uses it.

        Raises:
            DistpackError: The alphabet and the special tokens exceed `vocab_size`, or BPE or
                WordPiece training would produce a special token from ordinary text.
        """
        options, progress = self._options, Progress(quiet=not self.should_show_progress())
        context = ModelContext(byte_fallback=self._byte_fallback)
        with progress.track_stage("train", options.vocab_size, "token") as on_progress:
            word_counts = self._counter.get_counts()
            model = train_model_in_process(options, word_counts, context, on_progress)
        if warning := format_vocab_size_warning(options, model):
            warnings.warn(warning, stacklevel=2)
        return build_partial_tokenizer(model=model).model, self._build_added_tokens()

    def to_json(self) -> str:
        """Return the options and the word counts, in the trainer JSON of `tokenizers` 0.23."""
        words, counts = self._counter.get_counts()
        word_counts = dict(zip(map(bytes.decode, words.to_bytes()), counts.tolist()))
        return encode_trainer_json(self._options, word_counts)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Deserialize a trainer.

        Args:
            text: The result of `to_json`, or of `__getstate__` on a `tokenizers` trainer.

        Returns:
            A trainer with the options and the word counts in `text`.

        Raises:
            DistpackError: `text` is invalid, or describes another trainer class.
        """
        options, word_counts = decode_trainer_json(text)
        trainer_class = cls._classes_by_name[get_trainer_name(options)]
        trainer = trainer_class(**msgspec.structs.asdict(options))
        if not isinstance(trainer, cls):
            raise DistpackError(
                f"text describes a {trainer._trainer_name}, not a {cls.__name__}. "
                "Use TrainerWrapper.from_json."
            )
        word_counts = {word: count for word, count in word_counts.items() if word and count}
        trainer._add_words(word_counts, np.array(list(word_counts.values()), np.int64))
        return trainer


class _MergeTrainer(Trainer):
    """The options that BPE and WordPiece have in common."""

    min_frequency: int
    progress_format: str
    limit_alphabet: int | None
    initial_alphabet: list[str]
    continuing_subword_prefix: str | None
    end_of_word_suffix: str | None
    max_token_length: int | None

    def __init__(self, **options: Unpack[_BpeKeywords]) -> None:
        super().__init__(**options)


class BpeTrainer(_MergeTrainer):
    """Trains a byte-pair encoding model, with the merges of `tokenizers.trainers.BpeTrainer`.

    Args:
        vocab_size: The maximum number of tokens, including the alphabet and the special tokens.
            Default 30000.
        show_progress: Whether `train` reports progress on standard error. Default True.
        special_tokens: The tokens that receive the first ids. Default none.
        min_frequency: The minimum count of a pair to merge. Default 0.
        progress_format: Stored for compatibility with the JSON of `tokenizers`, and otherwise
            unused. Default "Indicatif".
        limit_alphabet: The maximum number of distinct characters. The rarest are removed from
            the words. Default None, for no limit.
        initial_alphabet: Characters to include even if no word contains them. Only the first
            character of each string is used. Default none.
        continuing_subword_prefix: The prefix of each token that does not start a word.
            Default None.
        end_of_word_suffix: The suffix of each token that ends a word. Default None.
        max_token_length: The limit on the length of a merged token, in characters. As in
            `tokenizers`, it is exclusive, and does not apply to a pair of single characters.
            Default None, for no limit.

    Raises:
        DistpackError: An option is unknown, has the wrong type, or is out of range.
    """


class WordPieceTrainer(_MergeTrainer):
    """Trains a WordPiece model, whose vocabulary is that of BPE with a prefix on continuations.

    Args:
        continuing_subword_prefix: The prefix of each piece that does not start a word.
            Default "##".
        **options: The other options of `BpeTrainer`, with the same defaults.

    Raises:
        DistpackError: An option is unknown, has the wrong type, or is out of range.
    """


class WordLevelTrainer(Trainer):
    """Trains a model whose tokens are the most frequent words.

    Args:
        vocab_size: The maximum number of tokens, including the special tokens. Default 30000.
        show_progress: Whether `train` reports progress on standard error. Default True.
        special_tokens: The tokens that receive the first ids. Default none.
        min_frequency: The minimum count of a word in the vocabulary. Default 0.

    Raises:
        DistpackError: An option is unknown, has the wrong type, or is out of range.
    """

    min_frequency: int

    def __init__(self, **options: Unpack[_WordLevelKeywords]) -> None:
        super().__init__(**options)


class UnigramTrainer(Trainer):
    """Trains a unigram language model by expectation maximization and pruning.

    Args:
        byte_fallback: Whether to reserve 256 byte pieces, which encode any character outside the
            vocabulary. It is neither an attribute nor a key of the JSON. Default True.
        vocab_size: The maximum number of pieces, including the special tokens and the byte
            pieces. Default 8000.
        show_progress: Whether `train` reports progress on standard error. Default True.
        special_tokens: The tokens that receive the first ids, after `unk_token` if they do not
            include it. Default none.
        n_sub_iterations: The number of EM iterations between pruning steps. Default 2.
        shrinking_factor: The maximum fraction of the pieces that a pruning step keeps, in (0, 1).
            Default 0.75.
        initial_alphabet: Characters to include even if no word contains them. Only the first
            character of each string is used. Default none.
        unk_token: The unknown token. Default None, which means "<unk>" with `byte_fallback`.
        max_piece_length: The maximum length of a piece in characters, up to 255. Default 16.
        seed_size: The maximum number of candidate substrings, up to 15,000,000.
            Default 1,000,000.

    Raises:
        DistpackError: An option is unknown, has the wrong type, or is out of range.
    """

    n_sub_iterations: int
    shrinking_factor: float
    initial_alphabet: list[str]
    unk_token: str | None
    max_piece_length: int
    seed_size: int

    def __init__(self, *, byte_fallback: bool = True, **options: Unpack[_UnigramKeywords]) -> None:
        super().__init__(**options)
        self._byte_fallback = byte_fallback


class TrainerWrapper:
    """Wraps any of the four trainers, for JSON whose trainer class is not known in advance.

    Args:
        trainer: The trainer to delegate to. It is available as the attribute `trainer`.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Deserialize a trainer of any class.

        Args:
            text: The result of `to_json`, or of `__getstate__` on a `tokenizers` trainer.

        Returns:
            A wrapper around the trainer that `text` describes.

        Raises:
            DistpackError: `text` is invalid.
        """
        return cls(Trainer.from_json(text))

    def to_json(self) -> str:
        """Return the options and the word counts, in the trainer JSON of `tokenizers` 0.23."""
        return self.trainer.to_json()

    def should_show_progress(self) -> bool:
        """Return the trainer's `show_progress` option."""
        return self.trainer.should_show_progress()

    def feed(self, iterator: Iterable[str], process: Callable[[str], Iterable[str]]) -> None:
        """Count the words of some texts. See `Trainer.feed` for the arguments."""
        self.trainer.feed(iterator, process)

    def train(self) -> tuple[Model, list[AddedToken]]:
        """Return the trained model and its special tokens. See `Trainer.train` for the errors."""
        return self.trainer.train()
