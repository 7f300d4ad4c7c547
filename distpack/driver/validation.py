"""Validates a job and resolves its settings before a runner starts."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import msgspec
from msgspec.structs import replace

from distpack import storage
from distpack.config import EncodingConfig, JobConfig, PackingConfig
from distpack.config.conversion import serialize_config
from distpack.corpus.blocks import MISSING, MISSING_FIELD_REMEDY
from distpack.corpus.files import Corpus, InputSplit
from distpack.corpus.input_splits import InputFile
from distpack.corpus.reader import (
    InputSplitReader,
    MissingFieldError,
    RecordParser,
    read_first_record,
)
from distpack.corpus.source_settings import list_source_packings, list_tasks
from distpack.driver import earlier_phases
from distpack.driver.encoding_settings import get_stop_token_ids, resolve_source_encodings
from distpack.driver.filter_checks import check_filter_fields
from distpack.driver.fim_settings import add_fim_tokens, apply_fim_defaults, build_fim_configs
from distpack.encoding.token_ids import MASK_FIELDS
from distpack.formats.boundary_tokens import BoundaryTokens
from distpack.kernels.hashing import derive_seed
from distpack.packing.segmentation import PackingPolicy
from distpack.stages.curation.references import list_reference_files
from distpack.stages.pack.history import History
from distpack.tokenizer.dropped_characters import get_check_key
from distpack.tokenizer.files import TokenizerFiles, load_tokenizer
from distpack.trainers.blueprint import TokenizerBlueprint
from distpack.trainers.variant_blueprints import build_job_blueprint

# The manifest contains no paths: the files that these settings name are fingerprinted instead.
_LOCATION_SETTINGS = ("decontaminate", "tokenizer", "like", "extend", "trainer", "chat_template")


def _is_tokenized(input_split: InputSplit, ignores_text: bool) -> bool:
    """Return whether the first record has `input_ids`, with labels or with no separate text."""
    if input_split.file_ranges[0].file.format in ("text", "csv", "tsv"):
        return False
    fields = (input_split.text_field, "input_ids", "labels", *MASK_FIELDS)
    text, ids, *labels = read_first_record(input_split, fields) or (None, None)
    if not isinstance(ids, list):
        return False
    has_labels = any(isinstance(values, list) and len(values) == len(ids) for values in labels)
    return has_labels or ignores_text or text in (MISSING, ids)


def _resolve_tasks(
    job: JobConfig, packing: PackingConfig, first_splits: list[InputSplit]
) -> JobConfig:
    """Detect the tokenized sources, and set the job's task to the one that describes its rows."""
    tasks: list[Any] = list_tasks(job)
    has_tokenized_first_source = False
    for index, (source, input_split) in enumerate(zip(job.sources, first_splits)):
        is_detectable = tasks[index] == "text" and not source.task
        if is_detectable and _is_tokenized(input_split, has_tokenized_first_source):
            tasks[index] = "tokens"
            has_tokenized_first_source |= index == 0
    if len(set(tasks)) == 1:
        return replace(job, packing=replace(packing, task=tasks[0]))
    sources = tuple(replace(source, task=task) for source, task in zip(job.sources, tasks))
    packing = replace(packing, task="chat" if "chat" in tasks else "tokens")
    return replace(job, sources=sources, packing=packing)


def _raise_missing_field(field: str, _: Any) -> None:
    raise MissingFieldError(
        field, f"{MISSING_FIELD_REMEDY}, or, for conversations, pass --task chat or preference"
    )


def _validate_text_field(input_split: InputSplit) -> None:
    """Raise the reader's error if the first record lacks the text field."""
    if read_first_record(input_split, (input_split.text_field,)) == (MISSING,):
        parser = RecordParser(
            (input_split.text_field,), partial(_raise_missing_field, input_split.text_field)
        )
        next(iter(InputSplitReader(input_split, parser, skip_bad=False)))


def build_packing_policy(
    packing: PackingConfig, tokenizer: TokenizerFiles, seed: int
) -> PackingPolicy:
    """Resolve the tokens that `packing` names to ids, and return its policy."""
    boundary_tokens, separator_id = BoundaryTokens(), None
    if packing.task == "text":
        boundary_tokens = tokenizer.get_boundary_tokens(packing.eos, packing.bos)
    elif not packing.has_rows:
        suffix_ids = tokenizer.get_boundary_tokens(packing.eos).suffix_ids[-1:]
        boundary_tokens = BoundaryTokens(suffix_ids=suffix_ids)
    elif packing.eos:
        boundary_tokens = BoundaryTokens(suffix_ids=(tokenizer.token_to_id(packing.eos, "--eos"),))
    if packing.bos and packing.task == "tokens":
        prefix_ids = (tokenizer.token_to_id(packing.bos, "--bos"),)
        boundary_tokens = BoundaryTokens(prefix_ids, boundary_tokens.suffix_ids)
    if packing.separator:
        separator_id = tokenizer.token_to_id(packing.separator, "--separator")
    policy = PackingPolicy.from_config(packing, boundary_tokens, separator_id, seed)
    if packing.task == "chat":
        return replace(policy, stop_token_ids=get_stop_token_ids(tokenizer))
    return policy


@dataclass(frozen=True)
class ValidatedJob:
    """A job that trains has a `blueprint`; any other has a `tokenizer`."""

    job: JobConfig
    corpus: Corpus
    input_splits: list[InputSplit]
    blueprint: TokenizerBlueprint | None
    tokenizer: TokenizerFiles | None
    encodings: tuple[EncodingConfig, ...]  # by source
    history: History

    @property
    def tasks(self) -> list[str]:
        return list_tasks(self.job)

    def build_policies(self, tokenizer: TokenizerFiles) -> list[PackingPolicy]:
        """Return the packing policy of each source."""
        packings, seed = list_source_packings(self.job), self.job.input.seed
        if self.history.phases:  # so that an epoch does not repeat the order of an earlier one
            seed = derive_seed(seed, len(self.history.phases))
        return [build_packing_policy(packing, tokenizer, seed) for packing in packings]

    @cached_property
    def reference_files(self) -> list[InputFile]:
        return list_reference_files(self.job)

    @property
    def read_files(self) -> list[InputFile]:
        """The files on whose content the output depends."""
        return self.corpus.files + self.reference_files

    @property
    def settings(self) -> dict[str, Any]:
        job, values = self.job, dict[str, Any]()
        for config in (job.input, job.training, job.packing):
            values.update(serialize_config(config) if config else {})
        if self.blueprint:
            values["trainer_options"] = msgspec.to_builtins(self.blueprint.options)
        if self.history.phases:
            values["after"] = [earlier.phase.fingerprint for earlier in self.history.phases]
        sources = map(serialize_config, job.sources)
        values["sources"] = [
            {name: value for name, value in source.items() if name not in ("path", "parallel_text")}
            for source in sources
        ]
        return {name: value for name, value in values.items() if name not in _LOCATION_SETTINGS}

    @property
    def training_key(self) -> str:
        """A fingerprint that changes whenever the trained tokenizer would."""
        weights = [source.weight for source in self.job.sources]
        input_split_keys = [input_split.key for input_split in self.input_splits]
        input_split_keys += [file.signature for file in self.reference_files]
        limits = self.job.training and (self.job.training.max_words, self.job.training.train_sample)
        # Raw JSON keeps the field order, which the fingerprint would otherwise sort.
        input_config = msgspec.Raw(msgspec.json.encode(serialize_config(self.job.input)))
        return storage.compute_fingerprint(
            self.blueprint, input_config, limits, weights, input_split_keys
        )

    @property
    def key(self) -> str:
        """A fingerprint that changes whenever the output would."""
        tokenizer = self.tokenizer and (self.tokenizer.text, self.tokenizer.config)
        check_key = get_check_key(self.tokenizer) if self.tokenizer else ()
        is_uniform = all(encoding == self.encodings[0] for encoding in self.encodings)
        encodings = self.encodings[0] if is_uniform else self.encodings
        return storage.compute_fingerprint(
            self.training_key, self.settings, tokenizer, encodings, *check_key
        )


def validate_job(job: JobConfig) -> ValidatedJob:
    earlier_outputs = earlier_phases.read_earlier_outputs(job)
    corpus = Corpus(job)
    input_splits, packing = corpus.build_input_splits(), job.packing
    check_filter_fields(job.sources, input_splits)
    eos = packing.eos if packing else None
    blueprint = build_job_blueprint(job, eos) if job.training else None
    blueprint = blueprint and add_fim_tokens(blueprint, job)
    if packing:
        packing = earlier_phases.inherit_settings(packing, earlier_outputs)
        earlier_settings = earlier_phases.list_earlier_settings(earlier_outputs)
        packing = apply_fim_defaults(packing, job.sources, earlier_settings)
    splits_by_source = {split.source_index: split for split in reversed(input_splits)}
    first_splits = [splits_by_source[index] for index in range(len(job.sources))]
    job, tokenizer = replace(job, packing=packing), None
    if packing and blueprint:
        blueprint.validate_boundary_tokens(packing.eos, packing.bos)
    elif packing:
        job = _resolve_tasks(job, packing, first_splits)
        tokenizer = load_tokenizer(packing.tokenizer or "")
        for source_packing in list_source_packings(job):
            build_packing_policy(source_packing, tokenizer, job.input.seed)  # raises if invalid
    tokenizer, encodings = resolve_source_encodings(tokenizer, job)
    for input_split, encoding in zip(first_splits, encodings):
        if encoding.task == "text" and not job.input.skip_bad:
            _validate_text_field(input_split)
    fim_configs = build_fim_configs(job, list_tasks(job), tokenizer or blueprint)
    encodings = tuple(replace(item, fim=fim) for item, fim in zip(encodings, fim_configs))
    corpus.job = job
    history = earlier_phases.build_history(earlier_outputs, corpus, tokenizer)
    return ValidatedJob(job, corpus, input_splits, blueprint, tokenizer, encodings, history)
