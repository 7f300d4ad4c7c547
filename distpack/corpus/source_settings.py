"""Resolves the settings that a source can override."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from distpack.config import JobConfig, PackingConfig, Source

_CHAT_TASKS = ("chat", "preference")
_CHAT_SETTINGS = ("chat_template", "template_args", "field_map", "train_turns")
_DOCUMENT_SETTINGS = ("bos", "eos")


def list_tasks(job: JobConfig) -> list[str]:
    """Return the task of each source."""
    default_task = job.packing.task if job.packing else "text"
    return [source.task or default_task for source in job.sources]


def _override_settings[Config: Struct](config: Config, source: Source, *names: str) -> Config:
    values = {name: getattr(source, name) for name in names}
    return replace(config, **{name: value for name, value in values.items() if value is not None})


def _reset_inapplicable_settings(packing: PackingConfig, is_chat: bool) -> PackingConfig:
    defaults, names = PackingConfig(), _DOCUMENT_SETTINGS if is_chat else _CHAT_SETTINGS
    values: dict[str, Any] = {name: getattr(defaults, name) for name in names}
    if not is_chat:
        values["allow_dropped"] = tuple({"characters"}.intersection(packing.allow_dropped))
    elif packing.overflow == "split":
        values["overflow"] = None
    return replace(packing, **values)


def apply_source_settings(job: JobConfig, source: Source) -> JobConfig:
    """Return `job` with the settings that apply to `source`.

    If the job mixes chats with other records, a job setting that suits only one of the two kinds
    applies only to that kind.
    """
    input_config = _override_settings(job.input, source, "input_format", "text_delimiter")
    if packing := job.packing:
        if len({task in _CHAT_TASKS for task in list_tasks(job)}) > 1:
            is_chat = (source.task or packing.task) in _CHAT_TASKS
            packing = _reset_inapplicable_settings(packing, is_chat)
        packing = _override_settings(packing, source, "task", "overflow", "field_map")
    return replace(job, input=input_config, packing=packing)


def list_source_packings(job: JobConfig) -> list[PackingConfig]:
    """Return the packing settings of each source, or nothing if `job` only trains."""
    packings = (apply_source_settings(job, source).packing for source in job.sources)
    return [packing for packing in packings if packing]
