"""Refuses a `--keep-fields` that cannot be stored, or that names an unknown field."""

from itertools import chain, groupby, starmap, zip_longest
from operator import attrgetter

from distpack.corpus.blocks import (
    format_missing_field_message,
)
from distpack.driver.field_search import iter_block_matches, list_available_fields
from distpack.driver.source_records import get_source_settings, list_parsed_fields
from distpack.driver.validation import ValidatedJob
from distpack.errors import DistpackError


def check_kept_fields(validated_job: ValidatedJob) -> None:
    packing = validated_job.job.packing
    if not packing or not packing.keep_fields:
        return
    if not packing.has_rows:
        raise DistpackError(
            f"--format {packing.format} stores only token ids. Omit --keep-fields, or pass "
            "--format arrow or parquet."
        )
    settings = validated_job.settings
    sources = [
        (list(input_splits), list_parsed_fields(get_source_settings(settings, source_index)))
        for source_index, input_splits in groupby(
            validated_job.input_splits, attrgetter("source_index")
        )
    ]
    for field in packing.keep_fields:
        # The sources are read in turn, so that one without the field is not read at length.
        matches = zip_longest(*(iter_block_matches(*source, field) for source in sources))
        if not any(map(any, matches)):
            names = dict.fromkeys(chain.from_iterable(starmap(list_available_fields, sources)))
            cause = format_missing_field_message(field, list(names), "Correct --keep-fields.")
            raise DistpackError(f"In a sample of the input, {cause}")
