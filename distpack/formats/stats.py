"""Counters that can be summed exactly across workers, because they store only integers."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from msgspec import UNSET, UnsetType

from distpack.errors import DistpackError


def _add_fields(left: Any, right: Any) -> dict[str, Any]:
    return {
        field.name: sum(filter(None, (getattr(left, field.name), getattr(right, field.name))))
        or field.default
        for field in fields(left)
    }


@dataclass(frozen=True)
class PackingStats:
    """Packing statistics. Instances with the same `seq_len` can be combined with `+` or `sum`.

    Attributes:
        total_sequences: `packed_sequences` plus the dropped and the truncated documents.
        packed_sequences: The number of sequences in the rows.
        num_packed_sequences: The number of rows.
        tokens: The number of tokens in the rows, excluding padding.
        seq_len: The maximum number of tokens in a row.
    """

    total_sequences: int = 0
    packed_sequences: int = 0
    num_packed_sequences: int = 0
    tokens: int = 0
    seq_len: int = 0

    @property
    def avg_sequences_per_pack(self) -> float:
        return self.packed_sequences / max(self.num_packed_sequences, 1)

    @property
    def avg_efficiency(self) -> float:
        """The fraction of token positions that are not padding."""
        return self.tokens / max(self.num_packed_sequences * self.seq_len, 1)

    @property
    def unpacked_sequences(self) -> int:
        """The number of dropped and truncated documents."""
        return self.total_sequences - self.packed_sequences

    @property
    def tokens_saved(self) -> int:
        """The padding tokens saved, relative to one row for each sequence."""
        return (self.packed_sequences - self.num_packed_sequences) * self.seq_len

    @property
    def compression_ratio(self) -> float:
        """The padded token count before packing, divided by that after packing."""
        return self.avg_sequences_per_pack

    def __add__(self, other: Self) -> Self:
        if self.seq_len and other.seq_len and self.seq_len != other.seq_len:
            raise DistpackError(
                f"Cannot add PackingStats with seq_len={self.seq_len} and seq_len={other.seq_len}."
            )
        return replace(
            self, **{**_add_fields(self, other), "seq_len": self.seq_len or other.seq_len}
        )

    def __radd__(self, start: int) -> Self:
        return self if start == 0 else NotImplemented

    def to_dict(self) -> dict[str, int | float]:
        """Return every field and property by name, as stored in `manifest.json`."""
        property_names = (
            name for name, value in vars(PackingStats).items() if isinstance(value, property)
        )
        return {**asdict(self), **{name: getattr(self, name) for name in property_names}}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Build an instance from the result of `to_dict`.

        Args:
            values: The fields by name. A missing field is 0, and other keys are ignored.

        Returns:
            The statistics.
        """
        return cls(**{field.name: values.get(field.name, 0) for field in fields(cls)})


@dataclass(frozen=True)
class Ledger:
    """Counts that account for every record, document and token. Combine instances with `+`.

    The stages count independently, so `find_count_mismatches` can detect lost or duplicated data.

    Attributes:
        records: Input records.
        empty_records: Records without text or tokens.
        rejected_records: Invalid records that `skip_bad` skipped.
        extra_samples: Documents in excess of one for each record.
        documents: Encoded documents.
        tokens: Encoded tokens, excluding boundary tokens.
        short_documents: Documents dropped for being shorter than `min_length`.
        long_documents: Documents dropped for being longer than `seq_len`.
        no_target_documents: Documents dropped for having no target token.
        dropped_tokens: Tokens of the dropped documents.
        unsampled_documents: Documents that the mix did not sample.
        unsampled_tokens: Tokens of the unsampled documents.
        repeated_documents: Copies of documents in epochs after the first.
        repeated_tokens: Tokens of the repeated documents.
        truncated_documents: Documents truncated to `seq_len`.
        truncated_tokens: Tokens removed by truncation.
        framing_tokens: Boundary and separator tokens added to the documents.
        packed_documents: Documents in the output.
        packed_tokens: Tokens in the output, excluding padding.
        padding_tokens: Untrained tokens that `sequence_multiple` added to the sequences, if any.
        dropped_characters: Characters that `allow_dropped` let the tokenizer skip, if any.
        filtered_records: Records that do not meet `filter`, if any.
        duplicate_documents: Records that `dedup` removed, if any.
        contaminated_documents: Records that `decontaminate` removed, if any.
        identical_answer_records: Preference records excluded for identical answers, if any.
        template_dropped_reasoning: Reasoning texts that the chat template dropped, if any.
        template_dropped_text: Texts beside a tool call that the chat template dropped, if any.
        template_dropped_calls: Messages with tool calls that the chat template dropped, if any.
        template_dropped_messages: Message contents that the chat template dropped, if any.
        template_dropped_tools: Tool lists that the chat template dropped, if any.
        template_dropped_documents: Document lists that the chat template dropped, if any.
        fim_documents: Encoded documents that consist of fill-in-the-middle examples, if any.
        fim_examples: Examples in these documents, if any.
        earlier_documents: Documents skipped because an earlier phase used them, if any.
        earlier_tokens: Tokens of those documents.
        resumed_documents: Documents whose start is in an earlier phase, if any. They are not
            counted in `packed_documents`.
        resumed_tokens: Tokens of those documents in this output.
    """

    records: int = 0
    empty_records: int = 0
    rejected_records: int = 0
    extra_samples: int = 0
    documents: int = 0
    tokens: int = 0
    short_documents: int = 0
    long_documents: int = 0
    no_target_documents: int = 0
    dropped_tokens: int = 0
    unsampled_documents: int = 0
    unsampled_tokens: int = 0
    repeated_documents: int = 0
    repeated_tokens: int = 0
    truncated_documents: int = 0
    truncated_tokens: int = 0
    framing_tokens: int = 0
    packed_documents: int = 0
    packed_tokens: int = 0
    padding_tokens: int | UnsetType = UNSET
    dropped_characters: int | UnsetType = UNSET
    filtered_records: int | UnsetType = UNSET
    duplicate_documents: int | UnsetType = UNSET
    contaminated_documents: int | UnsetType = UNSET
    identical_answer_records: int | UnsetType = UNSET
    template_dropped_reasoning: int | UnsetType = UNSET
    template_dropped_text: int | UnsetType = UNSET
    template_dropped_calls: int | UnsetType = UNSET
    template_dropped_messages: int | UnsetType = UNSET
    template_dropped_tools: int | UnsetType = UNSET
    template_dropped_documents: int | UnsetType = UNSET
    fim_documents: int | UnsetType = UNSET
    fim_examples: int | UnsetType = UNSET
    earlier_documents: int | UnsetType = UNSET
    earlier_tokens: int | UnsetType = UNSET
    resumed_documents: int | UnsetType = UNSET
    resumed_tokens: int | UnsetType = UNSET

    @property
    def dropped_documents(self) -> int:
        return self.short_documents + self.long_documents + self.no_target_documents

    def __add__(self, other: Self) -> Self:
        return replace(self, **_add_fields(self, other))

    def find_count_mismatches(self) -> list[str]:
        """Return a message for each total that is inconsistent with the other counts."""
        encoded_documents = self.records + self.extra_samples
        encoded_documents -= self.empty_records + self.rejected_records
        encoded_documents -= (self.identical_answer_records or 0) + (self.filtered_records or 0)
        encoded_documents -= (self.duplicate_documents or 0) + (self.contaminated_documents or 0)
        packed_documents = self.documents + self.repeated_documents
        packed_documents -= self.dropped_documents + self.unsampled_documents
        packed_tokens = self.tokens + self.repeated_tokens + self.framing_tokens
        packed_tokens -= self.dropped_tokens + self.unsampled_tokens + self.truncated_tokens
        packed_documents -= self.earlier_documents or 0
        packed_tokens += (self.resumed_tokens or 0) - (self.earlier_tokens or 0)
        return [
            f"the count of {name} is {actual:,}, expected {expected:,}"
            for name, expected, actual in (
                ("encoded documents", encoded_documents, self.documents),
                ("packed documents", packed_documents, self.packed_documents),
                ("packed tokens", packed_tokens, self.packed_tokens),
            )
            if actual != expected
        ]
