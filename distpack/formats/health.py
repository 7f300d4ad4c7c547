"""The health summary of labelled data: what is trained, and what encoding did not use."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

MAX_NAMES = 100  # of each group of counts, which the input could otherwise grow without limit


class Health(Struct, omit_defaults=True):
    """Token counts describe the encoded documents, before any is dropped or truncated."""

    encoded_tokens: int = 0
    trained_tokens: int = 0
    extra_sample_tokens: int = 0  # in the samples that precede each record's last
    quoted_markers: dict[str, int] = {}  # occurrences of each control token encoded as text
    unread_fields: dict[str, int] = {}  # records that have each field
    unknown_roles: dict[str, int] = {}  # records that have each role
    undeclared_stop_tokens: dict[str, int] = {}  # records with a turn that each token ends
    undesirable_records: int = 0  # whose kept label is false, as in KTO data

    @classmethod
    def from_counts(cls, counts: Mapping[str, int]) -> Health:
        """Select the counts named `FIELD` or `FIELD/NAME`, where FIELD is a field of this class."""
        fields: dict[str, Any] = {}
        for key, count in counts.items():
            field, is_named, name = key.partition("/")
            if field in cls.__struct_fields__:
                if is_named:
                    fields.setdefault(field, {})[name] = count
                else:
                    fields[field] = count
        return cls(**fields)


def limit_counts(counts: Counter[str]) -> dict[str, int]:
    """Return the nonzero counts, with only the most frequent names of each group."""
    limited_counts, group_sizes = {}, Counter[str]()
    for key, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        group = key.partition("/")[0]
        group_sizes[group] += 1
        if count and group_sizes[group] <= MAX_NAMES:
            limited_counts[key] = count
    return limited_counts
