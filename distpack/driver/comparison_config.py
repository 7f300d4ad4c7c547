"""Builds the configuration of `distpack compare` from flags, keywords and a job file."""

import os
from collections.abc import Mapping
from typing import Any

from distpack import storage
from distpack.config import ComparisonConfig, ExecutionConfig, InputConfig, JobConfig, Source
from distpack.config.conversion import convert_settings
from distpack.driver.job_config import build_sources, merge_job_file
from distpack.errors import DistpackError

# The settings of `InputConfig` that apply to a sample. Deduplication needs the whole input.
INPUT_SETTING_NAMES = (
    *("text_field", "input_format", "skip_bad", "seed"),
    *("input_split", "text_delimiter", "filter"),
)


def build_comparison_config(settings: Mapping[str, Any]) -> tuple[ComparisonConfig, JobConfig]:
    """Return the settings, and a job that only reads the sources. Each input is one source."""
    valid_names = {*ComparisonConfig.__struct_fields__, *INPUT_SETTING_NAMES}
    values = merge_job_file("compare", settings, valid_names | {"inputs", "sources"})
    config_values = {name: value for name, value in values.items() if name in valid_names}
    config = convert_settings(config_values, ComparisonConfig)
    if not config.tokenizers:
        raise DistpackError("Name the tokenizers to compare with --tokenizers, after the inputs.")
    if not (values.get("inputs") or values.get("sources")):
        raise DistpackError(
            "There is no input. Name the inputs before --tokenizers, which takes every value that "
            "follows it, or pass --config."
        )
    sources = build_sources(values.get("inputs"), values.get("sources"))
    if values.get("inputs"):
        paths = {storage.redact_uri(path): path for path in sources[0].path}
        sources = tuple(Source(name, (path,)) for name, path in paths.items())
    input_config = convert_settings(config_values, InputConfig)
    return config, JobConfig(sources, os.devnull, input_config, ExecutionConfig(), None, None)
