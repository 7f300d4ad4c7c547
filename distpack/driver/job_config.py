"""Builds a job's configuration from flags, keywords and a job file, and checks combinations."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from distpack import storage
from distpack.config import (
    CONFIG_CLASSES,
    Command,
    ExecutionConfig,
    InputConfig,
    JobConfig,
    PackingConfig,
    Source,
    TrainingConfig,
    format_flag,
    validate_row_settings,
)
from distpack.config.conversion import convert_settings
from distpack.corpus.source_settings import list_source_packings, list_tasks
from distpack.driver.format_checks import validate_format_settings
from distpack.errors import DistpackError


def _read_job_file(location: str) -> dict[str, Any]:
    import yaml

    display_location = storage.redact_uri(location)
    try:
        values = yaml.safe_load(storage.read_bytes(storage.normalize_location(location)))
    except (yaml.YAMLError, ValueError) as error:
        # PyYAML's excerpt of the line can hold part of a secret, too short to recognize.
        cause = re.sub(r":\n.*\n *\^", "", str(error))
        raise DistpackError(f"{display_location} is not valid YAML: {cause}") from None
    if not isinstance(values, dict):
        raise DistpackError(f"{display_location} must map settings to values: 'name: value'.")
    return {str(name).replace("-", "_"): value for name, value in values.items()}


def build_sources(inputs: Any, entries: Any) -> tuple[Source, ...]:
    if inputs and entries:
        raise DistpackError("Give either inputs or the job file's sources, not both.")
    if inputs:
        entries = [{"name": "default", "path": inputs}]
    if not entries:
        raise DistpackError("There is no input. Name files, directories or globs, or list sources.")
    if not isinstance(entries, list | tuple) or not all(isinstance(e, Mapping) for e in entries):
        raise DistpackError("sources must be a list whose items have a name and a path.")
    sources = tuple(
        convert_settings(entry, Source, f"source {position}")
        for position, entry in enumerate(entries, 1)
    )
    name, count = Counter(source.name for source in sources).most_common(1)[0]
    if count > 1:
        raise DistpackError(f"{count} sources have the name {name!r}. Give each a unique name.")
    for source in sources:
        if source.weight is not None and source.epochs:
            raise DistpackError(f"Source {source.name!r} has a weight and epochs. Give only one.")
    sources = tuple(source for source in sources if source.weight != 0)
    if not sources:
        raise DistpackError("Every source has weight 0. Give at least one a positive weight.")
    unweighted_names = [source.name for source in sources if not (source.weight or source.epochs)]
    if unweighted_names and any(source.weight for source in sources):
        raise DistpackError(
            f"Source {unweighted_names[0]!r} has no weight, but others have one. "
            "Give a weight or epochs to every source, or a weight to none."
        )
    return sources


def _validate_training_sources(sources: tuple[Source, ...]) -> None:
    for source in sources:
        if source.task not in (None, "text"):
            raise DistpackError(
                f"A tokenizer is trained on text, but source {source.name!r} has the task "
                f"{source.task}. Train without that source, then run distpack pack."
            )
        if source.epochs and any(other.weight for other in sources):
            raise DistpackError(
                f"A tokenizer is trained with a weight for every source or for none, but source "
                f"{source.name!r} has epochs. Give it a weight, or train the tokenizer first and "
                "run distpack pack."
            )


def _validate_input(config: InputConfig) -> None:
    defaults = InputConfig()
    if config.dedup_threshold != defaults.dedup_threshold and config.dedup != "near":
        raise DistpackError("--dedup-threshold needs --dedup near.")
    if config.decontaminate_ngram != defaults.decontaminate_ngram and not config.decontaminate:
        raise DistpackError("--decontaminate-ngram needs reference files in --decontaminate.")


def _validate_training(training: TrainingConfig) -> None:
    pipeline_flags = [
        format_flag(name) for name in ("split", "like", "extend") if getattr(training, name)
    ]
    if len(pipeline_flags) > 1:
        raise DistpackError(f"{' and '.join(pipeline_flags)} each set the pipeline. Give only one.")
    if training.vocab_size is None and training.trainer is None:
        raise DistpackError("Give the number of tokens to train with --vocab-size, such as 32000.")


def _validate_packing(packing: PackingConfig, command: Command) -> None:
    validate_row_settings(packing)
    validate_format_settings(packing)
    is_chat = packing.uses_chat_template
    is_megatron = packing.format == "megatron"
    is_concat = packing.strategy == "concat"
    has_row_settings = packing.max_sequences or packing.overflow or packing.separator
    for is_invalid, message in (
        (
            command == "pack" and not (packing.tokenizer or packing.after),
            "Name the tokenizer with --tokenizer.",
        ),
        (
            command == "run" and packing.after,
            "A later phase keeps the tokenizer. To use --after, run distpack pack.",
        ),
        (
            is_megatron and packing.after,
            "Megatron chooses the documents itself while it trains. Omit --after, or choose "
            "another format.",
        ),
        (
            packing.validation > 1 and packing.validation % 1,
            "--validation takes a fraction below 1 or a whole number of tokens, got "
            f"{packing.validation:g}.",
        ),
        (
            command == "run" and packing.tokenizer,
            "distpack run trains its own tokenizer. To use --tokenizer, run distpack pack.",
        ),
        (
            command == "run" and packing.task != "text",
            f"A tokenizer is trained on text. For --task {packing.task}, run distpack pack.",
        ),
        (
            is_megatron and (is_chat or has_row_settings or packing.strategy != "auto"),
            "--format megatron writes whole documents and no rows or labels. Omit --task, "
            "--strategy, --overflow, --max-sequences and --separator, or choose another format.",
        ),
        (
            is_megatron and packing.token_budget,
            "Megatron does its own mixing, from blend.txt. Omit --token-budget.",
        ),
        (
            is_chat and (is_concat or packing.overflow == "split"),
            f"A {packing.task} record is never split. Choose another --strategy or --overflow.",
        ),
        (
            packing.task == "preference" and (packing.overflow == "truncate" or packing.separator),
            "A preference record is never truncated or extended. Omit --separator, and choose "
            "--overflow drop or error.",
        ),
        (is_chat and packing.eos, "The chat template ends each turn. Omit --eos."),
        (
            not is_chat and (packing.chat_template or packing.template_args),
            "A chat template needs --task chat or --task preference.",
        ),
        (
            not is_chat and (packing.field_map or packing.train_turns != "assistant"),
            "--field-map and --train-turns need --task chat or --task preference.",
        ),
        (
            packing.task == "preference" and packing.train_turns == "all",
            "A preference record scores only its answers. Omit --train-turns all.",
        ),
    ):
        if is_invalid:
            raise DistpackError(message)


def _validate_source_packings(job: JobConfig, command: Command) -> None:
    """Validate each source's settings. An error that is not common to all names its source."""
    errors: dict[str, str] = {}
    for source, packing in zip(job.sources, list_source_packings(job)):
        try:
            _validate_packing(packing, command)
        except DistpackError as error:
            errors[source.name] = str(error)
    for name, message in errors.items():
        is_common = list(errors.values()) == [message] * len(job.sources)
        raise DistpackError(message if is_common else f"Source {name!r}: {message}")


def _validate_mix(job: JobConfig, packing: PackingConfig) -> None:
    tasks = set(list_tasks(job))
    if "preference" in tasks and len(tasks) > 1:
        raise DistpackError(
            "Preference records have their own loss, so they cannot share rows with the task "
            f"{min(tasks - {'preference'})}. Pack them in a separate job."
        )
    if packing.token_budget and all(source.epochs for source in job.sources):
        raise DistpackError(
            "The epochs of every source already set the size of the output. Omit --token-budget, "
            "or give a source a weight instead."
        )
    for source in job.sources:
        if (source.epochs or 0) > packing.max_epochs:
            raise DistpackError(
                f"Source {source.name!r} has epochs: {source.epochs:g}, which exceeds --max-epochs "
                f"{packing.max_epochs:g}. Pass --max-epochs {source.epochs:g}."
            )


def _get_setting_names(command: Command) -> set[str]:
    fields = (config_class.__struct_fields__ for config_class in CONFIG_CLASSES[command])
    return {"inputs", "sources", "output"}.union(*fields)


def merge_job_file(
    command: str, settings: Mapping[str, Any], valid_names: set[str]
) -> dict[str, Any]:
    """Return `settings`, which override those of the job file that `settings["config"]` names."""
    values = {name: value for name, value in settings.items() if value is not None}
    file_values = _read_job_file(os.fspath(values.pop("config"))) if "config" in values else {}
    if not values.get("inputs"):
        values.pop("inputs", None)
    if values.get("inputs") or values.get("sources"):
        file_values.pop("inputs", None)
        file_values.pop("sources", None)

    # A job file may hold the settings of any command, so that it serves `train` and then `pack`.
    unknown_names = (values.keys() - valid_names) | (file_values.keys() - _get_setting_names("run"))
    if unknown_names:
        name = min(unknown_names)
        suggestions = difflib.get_close_matches(name, valid_names, 1)
        remedy = (
            f"Did you mean {suggestions[0]!r}?"
            if suggestions
            else f"See distpack {command} --help."
        )
        raise DistpackError(f"distpack {command} has no setting {name!r}. {remedy}")
    return {name: value for name, value in file_values.items() if value is not None} | values


def build_job_config(command: Command, settings: Mapping[str, Any]) -> JobConfig:
    """Validate `settings`, together with those of their job file."""
    values = merge_job_file(command, settings, _get_setting_names(command))
    if not isinstance(values.get("output"), str | os.PathLike) or not values["output"]:
        raise DistpackError("Name the output directory with -o.")

    def build_config[Config: Struct](config_class: type[Config]) -> Config:
        names = values.keys() & config_class.__struct_fields__
        return convert_settings({name: values[name] for name in sorted(names)}, config_class)

    job = JobConfig(
        training=build_config(TrainingConfig) if command != "pack" else None,
        packing=build_config(PackingConfig) if command != "train" else None,
        input=build_config(InputConfig),
        execution=build_config(ExecutionConfig),
        sources=build_sources(values.get("inputs"), values.get("sources")),
        output=storage.normalize_location(values["output"]),
    )
    _validate_input(job.input)
    if job.training:
        _validate_training(job.training)
        _validate_training_sources(job.sources)
    if job.packing:
        _validate_source_packings(job, command)
        _validate_mix(job, job.packing)
    return job
