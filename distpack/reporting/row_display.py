"""Decodes rows to text, with the trained tokens marked."""

from collections.abc import Iterator
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

from distpack.formats.field_types import FIELD_COLUMN_PREFIX
from distpack.formats.manifest import Manifest
from distpack.formats.shard_reader import iter_shard_batches
from distpack.runtime.progress import format_count


class DisplaySequence(NamedTuple):
    origin: str
    ids: list[int]
    trained_mask: list[bool]
    branch_ids: list[int] | None = None
    record_key: tuple[int, int] | None = None  # the index of its file, and of its record in that
    fields: dict[str, Any] | None = None


def _iter_rows(
    output_directory: str, manifest: Manifest, start_row: int, split: str | None
) -> Iterator[dict[str, Any]]:
    skip_count = start_row
    for shard in manifest.shards:
        if split not in (None, shard.split):
            continue
        if skip_count >= shard.rows:
            skip_count -= shard.rows
            continue
        for batch in iter_shard_batches(output_directory, shard):
            for row_index in range(skip_count, len(batch)):
                yield batch.slice(row_index, 1).to_pylist()[0]
            skip_count = max(skip_count - len(batch), 0)


def _iter_sequences(manifest: Manifest, row: dict[str, Any]) -> Iterator[DisplaySequence]:
    start = 0
    for index, length in enumerate(row["seq_lengths"]):
        origin, record_key = "document", None
        if "seq_file" in row:
            record_key = row["seq_file"][index], row["seq_record"][index]
            file = manifest.inputs[row["seq_file"][index]]
            origin = f"{manifest.sources[file.source].name}: {file.name}, "
            origin += f"record {row['seq_record'][index] + 1}, offset {row['seq_offset'][index]}"
        end = start + length - (row["seq_padding"][index] if "seq_padding" in row else 0)
        labels = row.get("labels", row["input_ids"])[start:end]
        trained_mask = [label >= 0 for label in labels]
        ids = row["input_ids"][start:end]
        branch_ids = row["branch_ids"][start:end] if "branch_ids" in row else None
        fields = {
            name.removeprefix(FIELD_COLUMN_PREFIX): values[index]
            for name, values in row.items()
            if name.startswith(FIELD_COLUMN_PREFIX)
        }
        yield DisplaySequence(origin, ids, trained_mask, branch_ids, record_key, fields)
        start += length


def read_display_rows(
    output_directory: str,
    manifest: Manifest,
    row_count: int,
    start_row: int = 0,
    split: str | None = None,
) -> list[list[DisplaySequence]]:
    """Without `split`, the validation rows are numbered after the training rows."""
    rows = islice(_iter_rows(output_directory, manifest, start_row, split), row_count)
    return [list(_iter_sequences(manifest, row)) for row in rows]


def decode_tokens(backend_tokenizer: Any, ids: list[int]) -> list[str]:
    """Return the text that each token appends: "" for a token that ends inside a character."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    try:
        return [stream.step(backend_tokenizer, token_id) or "" for token_id in ids]
    except Exception:  # `tokenizers` raises a bare Exception if a decoder rewrites earlier text
        return [backend_tokenizer.decode([token_id], False) for token_id in ids]


def iter_branches(sequence: DisplaySequence) -> Iterator[tuple[str, DisplaySequence]]:
    """Yield the prompt and each answer of a preference record with its label, or else the whole."""
    if sequence.branch_ids is None:
        yield "", sequence
        return
    start, is_pair = 0, max(sequence.branch_ids) == 1
    for branch_id, tokens in groupby(sequence.branch_ids):
        end = start + len(list(tokens))
        role = " (chosen)" if branch_id == 0 else " (rejected)" if is_pair else ""
        label = "prompt: " if branch_id < 0 else f"answer {branch_id + 1}{role}: "
        yield label, DisplaySequence("", sequence.ids[start:end], sequence.trained_mask[start:end])
        start = end


def list_display_tokens(
    backend_tokenizer: Any, sequence: DisplaySequence, max_tokens: int
) -> list[tuple[str, bool]]:
    """Return the text of up to `max_tokens` tokens, and whether each is trained.

    The middle of a long prompt is omitted, so that the first trained tokens are always included.
    """
    ids, mask = sequence.ids, sequence.trained_mask
    prompt_length = mask.index(True) if True in mask else 0
    ranges = [slice(max_tokens)]
    if len(ids) > max_tokens and prompt_length > max_tokens // 2:
        edge_length = max_tokens // 4
        start = prompt_length - edge_length
        ranges = [slice(edge_length), slice(start, start + max_tokens - edge_length)]
    tokens: list[tuple[str, bool]] = []
    for token_range in ranges:
        if token_range.start:
            omitted_count = token_range.start - ranges[0].stop
            tokens.append((f" … {format_count(omitted_count, 'token')} … ", False))
        tokens += zip(decode_tokens(backend_tokenizer, ids[token_range]), mask[token_range])
    return [*tokens, (" …", False)] if ranges[-1].stop < len(ids) else tokens


def format_sequence(backend_tokenizer: Any, sequence: DisplaySequence, max_tokens: int) -> str:
    """Return the text of up to `max_tokens` tokens, with trained spans between ⟦ and ⟧."""
    text = ""
    tokens = list_display_tokens(backend_tokenizer, sequence, max_tokens)
    for is_trained, span_tokens in groupby(tokens, itemgetter(1)):
        span_text = "".join(token_text for token_text, _ in span_tokens)
        text += f"⟦{span_text}⟧" if is_trained else span_text
    return text.replace("\n", "\\n")
