"""Refuses a filter that names an unknown field."""

from itertools import groupby
from operator import attrgetter

from distpack.config import Source
from distpack.corpus.blocks import (
    format_missing_field_message,
)
from distpack.corpus.input_splits import InputSplit
from distpack.driver.field_search import iter_block_matches, list_available_fields
from distpack.errors import DistpackError


def check_filter_fields(sources: tuple[Source, ...], input_splits: list[InputSplit]) -> None:
    for source_index, group in groupby(input_splits, attrgetter("source_index")):
        source_splits, name = list(group), sources[source_index].name
        if not (conditions := source_splits[0].conditions):
            continue
        files = (item.file for input_split in source_splits for item in input_split.file_ranges)
        if text_file := next((file for file in files if file.format == "text"), None):
            raise DistpackError(
                f"--filter {conditions[0].text!r} needs fields, but {text_file.name} of source "
                f"{name!r} is plain text. Set filter on the other sources only."
            )
        parsed_fields = (source_splits[0].text_field,)
        for field in (condition.field for condition in conditions):
            if not any(iter_block_matches(source_splits, parsed_fields, field, conditions)):
                names = list_available_fields(source_splits, parsed_fields)
                cause = format_missing_field_message(field, names, "Correct --filter.")
                raise DistpackError(f"In source {name!r}, {cause}")
