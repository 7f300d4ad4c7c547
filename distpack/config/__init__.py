"""Every setting of a job, declared once. Flags, job files and Python keywords all fill these."""

from copy import copy
from datetime import date
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from distpack.errors import DistpackError

MAX_SEQ_LEN = 1 << 20
THINK_TAGS = ("<think>", "</think>")
# The names that --field-map accepts: fields of a record, and keys of a message.
RECORD_FIELD_NAMES = (
    *("messages", "prompt", "completion", "instruction", "input", "history", "segments"),
    *("chosen", "rejected", "answers", "system", "tools", "functions", "documents"),
    *("chat_template_kwargs", "label", "weight", "media"),
)
MESSAGE_FIELD_NAMES = ("role", "content", "reasoning", "tool_calls", "train")
_FIELD_NAME_SYNONYMS = {"conversations": "messages", "output": "completion"}

Command = Literal["run", "train", "pack"]
InputFormat = Literal["json", "parquet", "arrow", "csv", "tsv", "text"]
Strategy = Literal["auto", "optimal", "best-fit", "first-fit", "similar-length", "random", "concat"]
Task = Literal["text", "chat", "preference", "tokens"]
Overflow = Literal["split", "truncate", "drop", "error"]
DroppedKind = Literal["reasoning", "text", "calls", "messages", "tools", "documents", "characters"]
PositiveInt = Annotated[int, Meta(ge=1, lt=1 << 62)]
NonNegativeInt = Annotated[int, Meta(ge=0, lt=1 << 62)]
Probability = Annotated[float, Meta(ge=0, le=1)]


def _describe(description: str, metavar: str = "N", group_title: str | None = None) -> Meta:
    """Return the metadata from which `--help` is generated."""
    return Meta(extra={"description": description, "metavar": metavar, "group_title": group_title})


def _describe_chat(description: str, metavar: str = "N") -> Meta:
    return _describe(description, metavar, "chat and preference tasks")


def _describe_variant(description: str, metavar: str = "N") -> Meta:
    return _describe(description, metavar, "superbpe and parity-bpe")


def _describe_fim(description: str, metavar: str = "N") -> Meta:
    return _describe(description, metavar, "fill-in-the-middle")


def _describe_curation(description: str, metavar: str = "N") -> Meta:
    return _describe(description, metavar, "duplicates and contamination")


class Source(Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[
        # `\w` excludes combining marks, which the accents and vowel signs of many scripts are.
        Annotated[str, Meta(pattern=r"^\w[\w. \u0300-\u1dff\u3099\u309a-]*\Z")],
        _describe("its name in summaries; required"),
    ]
    path: Annotated[tuple[str, ...], _describe("one input or a list of inputs; required")]
    weight: Annotated[
        Annotated[float, Meta(ge=0, lt=1e18)] | None,
        _describe("relative amount of bytes when training, and of tokens when packing; 0 omits it"),
    ] = None
    text_field: Annotated[str | None, _describe("overrides --text-field")] = None
    replay: Annotated[bool, _describe("true puts its tokens in the retention loss term")] = False
    filter: Annotated[tuple[str, ...], _describe("conditions in addition to --filter")] = ()
    epochs: Annotated[
        Annotated[float, Meta(gt=0, lt=1e9)] | None,
        _describe("number of passes over it, such as 0.5 or 2, instead of a weight"),
    ] = None
    task: Annotated[Task | None, _describe("overrides --task")] = None
    input_format: Annotated[InputFormat | None, _describe("overrides --input-format")] = None
    text_delimiter: Annotated[str | None, _describe("overrides --text-delimiter")] = None
    field_map: Annotated[tuple[str, ...] | None, _describe("overrides --field-map")] = None
    overflow: Annotated[Overflow | None, _describe("overrides --overflow")] = None
    fim_rate: Annotated[Probability | None, _describe("overrides --fim-rate")] = None
    parallel_text: Annotated[
        str | None, _describe("parity-bpe: a text file with the same sentences for each source")
    ] = None
    parity_ratio: Annotated[
        Annotated[float, Meta(gt=0, lt=1e18)] | None,
        _describe("parity-bpe: its relative target of bytes per token"),
    ] = None


class InputConfig(Struct, frozen=True):
    """How input is read. These settings affect the output, and the manifest records them."""

    text_field: Annotated[
        str, _describe("field that holds the text; a.b is a nested field", "NAME")
    ] = "text"
    input_format: Annotated[
        InputFormat | None, _describe("format of every file (default: from its suffix)")
    ] = None
    skip_bad: Annotated[
        bool, _describe("write invalid records to rejects.jsonl instead of stopping")
    ] = False
    seed: Annotated[NonNegativeInt, _describe("seed of shuffles and samples")] = 0
    input_split: Annotated[
        str | None,
        _describe("split to read from a data set that has several (default: train)", "NAME"),
    ] = None
    text_delimiter: Annotated[
        str | None,
        _describe(r"ends each document of a text file: \n for lines, \n\n for paragraphs", "TEXT"),
    ] = None
    filter: Annotated[
        tuple[str, ...],
        _describe("keep only the records that meet each condition: 'score >= 3'", "CONDITION"),
    ] = ()
    dedup: Annotated[
        Literal["exact", "near"] | None,
        _describe_curation("keep only the first of identical documents, or also of similar ones"),
    ] = None
    dedup_threshold: Annotated[
        Annotated[float, Meta(ge=0.3, le=1)],
        _describe_curation("minimum Jaccard similarity of near duplicates", "FRACTION"),
    ] = 0.75
    decontaminate: Annotated[
        tuple[str, ...],
        _describe_curation("remove documents that overlap the records of these files", "INPUT"),
    ] = ()
    decontaminate_ngram: Annotated[
        Annotated[int, Meta(ge=1, le=64)],
        _describe_curation("number of consecutive words that count as an overlap"),
    ] = 13


class ExecutionConfig(Struct, frozen=True):
    """How the job runs. None of these settings changes the tokenizer, shards or manifest."""

    runner: Annotated[
        Literal["auto", "local", "ray"],
        _describe("local uses threads; auto is ray on a cluster, and otherwise the faster one"),
    ] = "auto"
    workers: Annotated[PositiveInt | None, _describe("maximum number of CPUs (default: all)")] = (
        None
    )
    cache: Annotated[
        str | None, _describe("keep and reuse word counts and encoded tokens here", "DIR")
    ] = None
    scratch: Annotated[
        str | None, _describe("directory for temporary files (default: in OUT)", "DIR")
    ] = None
    overwrite: Annotated[bool, _describe("replace a finished output of another job")] = False
    dry_run: Annotated[bool, _describe("estimate from a sample, and write nothing")] = False
    quiet: Annotated[bool, _describe("print no progress and no summary")] = False


class TrainingConfig(Struct, frozen=True):
    model: Annotated[
        Literal["bpe", "superbpe", "parity-bpe", "wordpiece", "wordlevel", "unigram"] | None,
        _describe("tokenizer model (default: bpe)"),
    ] = None
    vocab_size: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 24)] | None,
        _describe("number of tokens, including special tokens"),
    ] = None
    split: Annotated[
        Literal["default", "gpt2", "cl100k", "o200k", "qwen2"] | None,
        _describe("pattern by which byte-level BPE splits text into words"),
    ] = None
    like: Annotated[
        str | None, _describe("reuse this tokenizer's pipeline and special tokens", "TOKENIZER")
    ] = None
    extend: Annotated[str | None, _describe("add tokens to this BPE tokenizer", "TOKENIZER")] = None
    trainer: Annotated[
        str | None, _describe("trainer options, as JSON that tokenizers saved", "FILE")
    ] = None
    special_tokens: Annotated[
        tuple[str, ...] | None, _describe("special tokens, which get the first ids", "TOKEN")
    ] = None
    min_frequency: Annotated[
        NonNegativeInt | None, _describe("minimum count of a merged pair or a word")
    ] = None
    max_token_length: Annotated[
        PositiveInt | None, _describe("BPE tokens stay below this length")
    ] = None
    max_words: Annotated[PositiveInt, _describe("maximum number of distinct words to train on")] = (
        10_000_000
    )
    train_sample: Annotated[
        PositiveInt | None, _describe("train on only this much input, such as 10GB", "BYTES")
    ] = None
    split_pattern: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        _describe("regular expression to use instead of a named --split", "REGEX"),
    ] = None
    max_digits: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None,
        _describe("maximum number of consecutive digits in a token"),
    ] = None
    reserved_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=1 << 16)],
        _describe("number of placeholder special tokens to add, for later use"),
    ] = 0
    transition_size: Annotated[
        PositiveInt | None,
        _describe_variant("number of tokens before any may span words (default: 90 percent)"),
    ] = None
    superword_sample: Annotated[
        PositiveInt,
        _describe_variant("amount of input for the tokens after the transition", "BYTES"),
    ] = 250_000_000
    global_merges: Annotated[
        NonNegativeInt, _describe_variant("number of first merges that sum all sources' counts")
    ] = 0
    parity_variant: Annotated[
        Literal["base", "window"],
        _describe_variant("window limits one source's share of the recent merges"),
    ] = "base"
    parity_window_size: Annotated[
        PositiveInt, _describe_variant("number of recent merges in the window")
    ] = 100
    parity_alpha: Annotated[
        Annotated[float, Meta(gt=0, lt=1e18)],
        _describe_variant("maximum share of the window, as a multiple of an equal share", "X"),
    ] = 2.0


class PackingConfig(Struct, frozen=True):
    tokenizer: Annotated[str | None, _describe("tokenizer to encode with", "FILE|DIR|HUB_ID")] = (
        None
    )
    seq_len: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_SEQ_LEN)] | None, _describe("row length in tokens")
    ] = None
    bos: Annotated[str | None, _describe("token that starts each document", "TOKEN")] = None
    eos: Annotated[str | None, _describe("token that ends each document", "TOKEN")] = None
    task: Annotated[Task, _describe("type of the records; tokens reads input_ids and labels")] = (
        "text"
    )
    format: Annotated[
        Literal["arrow", "parquet", "megatron", "bin"],
        _describe("file format of the shards; bin is flat token files with llm.c's header"),
    ] = "arrow"
    strategy: Annotated[Strategy, _describe("algorithm that assigns sequences to rows")] = "auto"
    overflow: Annotated[
        Overflow | None,
        _describe("what to do with a document longer than a row (default: split; chats: error)"),
    ] = None
    max_sequences: Annotated[
        PositiveInt | None, _describe("maximum number of sequences in a row")
    ] = None
    sequence_multiple: Annotated[
        PositiveInt, _describe("pad each sequence to a multiple of N, for context parallelism")
    ] = 1
    min_length: Annotated[PositiveInt, _describe("drop documents with fewer tokens")] = 1
    separator: Annotated[str | None, _describe("token added after each document", "TOKEN")] = None
    shuffle: Annotated[bool, _describe("shuffle the rows")] = True
    shard_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 28)] | None,
        _describe("shard size in tokens, including padding"),
    ] = None
    validation: Annotated[
        Annotated[float, Meta(ge=0, lt=1e15)],
        _describe(
            "validation split: a fraction of the documents, such as 0.01, or a number of tokens "
            "from each source, such as 2M",
            "AMOUNT",
        ),
    ] = 0.0
    token_budget: Annotated[
        PositiveInt | None, _describe("number of training tokens to write, such as 1.5B")
    ] = None
    max_epochs: Annotated[
        Annotated[float, Meta(gt=0)],
        _describe("maximum number of passes over a source in a mix", "EPOCHS"),
    ] = 4.0
    keep_fields: Annotated[
        tuple[Annotated[str, Meta(min_length=1)], ...],
        _describe("fields to store with each sequence, such as an id, a label or rewards", "NAME"),
    ] = ()
    after: Annotated[
        tuple[str, ...], _describe("continue each source where these outputs stopped", "OUT")
    ] = ()
    allow_dropped: Annotated[
        tuple[DroppedKind, ...],
        _describe(
            "count this loss instead of stopping: characters that the tokenizer drops, or "
            "reasoning, text, calls, messages, tools or documents that the chat template drops",
            "KIND",
        ),
    ] = ()
    chat_template: Annotated[
        str | None, _describe_chat("template to use instead of the tokenizer's", "FILE")
    ] = None
    template_args: Annotated[
        dict[str, Any], _describe_chat("variables for the template", "JSON")
    ] = {}
    template_date: Annotated[
        date, _describe_chat("date that the template sees as today", "YYYY-MM-DD")
    ] = date(2025, 1, 1)
    allow_markers: Annotated[
        tuple[str, ...],
        _describe("more added tokens that keep their id inside a text or a message", "TOKEN"),
    ] = ()
    layout: Annotated[
        Literal["shared", "duplicated"],
        _describe_chat("store a preference record's prompt once, or once for each answer"),
    ] = "shared"
    field_map: Annotated[
        tuple[str, ...],
        _describe_chat("read NAME, such as prompt or completion, from FIELD", "NAME=FIELD"),
    ] = ()
    train_turns: Annotated[
        Literal["assistant", "last", "all"],
        _describe_chat("train every assistant turn, only the last one, or all tokens"),
    ] = "assistant"
    fim_rate: Annotated[
        Probability, _describe_fim("fraction of text documents to turn into examples", "FRACTION")
    ] = 0.0
    fim_spm_rate: Annotated[
        Probability, _describe_fim("fraction of examples that have the suffix first", "FRACTION")
    ] = 0.5
    fim_tokens: Annotated[
        tuple[str, ...],
        _describe_fim("the prefix, suffix and middle tokens (default: found by name)", "TOKEN"),
    ] = ()
    fim_length: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_SEQ_LEN)] | None,
        _describe_fim("maximum length of an example in tokens (default: --seq-len)"),
    ] = None

    @property
    def uses_chat_template(self) -> bool:
        return self.task in ("chat", "preference")

    @property
    def has_rows(self) -> bool:
        """Whether the format stores rows of `seq_len`. The others store whole documents."""
        return self.format in ("arrow", "parquet")


class ComparisonConfig(Struct, frozen=True):
    """The settings of `distpack compare`, besides those of `InputConfig`."""

    tokenizers: Annotated[
        tuple[str, ...], _describe("files, directories or Hub ids of tokenizers", "TOKENIZER")
    ] = ()
    sample_bytes: Annotated[
        PositiveInt | None,
        _describe("text to measure of each source (default: 4MB, and 64MB in all)", "BYTES"),
    ] = None
    json: Annotated[str | None, _describe("also write the results as JSON", "FILE")] = None
    report: Annotated[str | None, _describe("also write an HTML page", "FILE")] = None
    quiet: Annotated[bool, _describe("print no table")] = False


def _retain_default(value: Any) -> Any:
    """Return a field that is serialized even at its default, despite `omit_defaults`."""
    return msgspec.field(default_factory=lambda: copy(value))


class FimConfig(Struct, frozen=True):
    """The fill-in-the-middle settings of one source. At rate 0, it only reserves `tokens`."""

    tokens: tuple[str, ...]  # prefix, suffix, middle
    rate: float = 0.0
    spm_rate: float = 0.0
    seed: int = 0
    max_example_length: int | None = None  # excluding boundary tokens


class EncodingConfig(Struct, frozen=True, omit_defaults=True):
    """What encoded tokens depend on, besides the tokenizer and the input.

    Its field names and their order are part of the token cache's key. The fields of the first
    release are always serialized, and later ones only if they differ from their default.
    """

    task: str
    template: str | dict[str, str] | None = _retain_default(None)  # a dict holds named templates
    variables: dict[str, Any] = _retain_default({})
    date: str | None = _retain_default(None)
    allowed_markers: tuple[str, ...] = _retain_default(())
    layout: str | None = _retain_default(None)
    allow_dropped: tuple[DroppedKind, ...] = ()
    field_map: tuple[tuple[str, str], ...] = ()
    train_turns: Literal["last", "all"] | None = None  # None trains every assistant turn
    stop_token_ids: tuple[int, ...] = ()  # for the tokens task, the EOS that packing appends
    revision: int = 0
    start_token_ids: tuple[int, ...] = ()  # for the tokens task, the BOS that packing prepends
    fim: FimConfig | None = None
    keep_fields: tuple[str, ...] = ()
    breaks_at_spans: bool = False  # no token of a chat contains both trained and untrained text


class JobConfig(Struct, frozen=True):
    sources: tuple[Source, ...]
    output: str
    input: InputConfig
    execution: ExecutionConfig
    training: TrainingConfig | None
    packing: PackingConfig | None


CONFIG_CLASSES: dict[Command, tuple[type[Struct], ...]] = {
    "run": (TrainingConfig, PackingConfig, InputConfig, ExecutionConfig),
    "train": (TrainingConfig, InputConfig, ExecutionConfig),
    "pack": (PackingConfig, InputConfig, ExecutionConfig),
}


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_field_map(entries: tuple[str, ...]) -> dict[str, str]:
    """Return the field of each name in `NAME=FIELD` entries. An empty field is never read."""
    field_map, valid_names = {}, (*RECORD_FIELD_NAMES, *MESSAGE_FIELD_NAMES)
    for entry in entries:
        name, separator, field = entry.partition("=")
        name = _FIELD_NAME_SYNONYMS.get(name, name)
        if not separator or name not in valid_names or name in field_map:
            raise DistpackError(
                f"Invalid --field-map {entry!r}. Write NAME=FIELD, once for each NAME, where NAME "
                f"is one of: {', '.join(valid_names)}."
            )
        field_map[name] = field
    return field_map


def validate_row_settings(packing: PackingConfig) -> None:
    if not packing.seq_len and packing.has_rows:
        raise DistpackError("Give the row length with --seq-len, such as 2048.")
    if packing.strategy == "concat" and packing.max_sequences:
        raise DistpackError("concat fills every row, so it cannot respect --max-sequences.")
