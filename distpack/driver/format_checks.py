"""Refuses the settings that `--format bin`, `--sequence-multiple` and `--bos` cannot honor."""

from distpack.config import PackingConfig
from distpack.errors import DistpackError


def validate_format_settings(packing: PackingConfig) -> None:
    is_flat, multiple = packing.format == "bin", packing.sequence_multiple
    has_row_settings = packing.max_sequences or packing.overflow or packing.strategy != "auto"
    seq_len = packing.seq_len or 0
    for is_invalid, message in (
        (
            is_flat and packing.uses_chat_template,
            f"--format bin stores no labels, which --task {packing.task} needs. Pass --format "
            "arrow or parquet.",
        ),
        (
            is_flat and has_row_settings,
            "--format bin writes whole documents and no rows. Omit --strategy, --overflow and "
            "--max-sequences, or choose another format.",
        ),
        (
            multiple > 1 and not packing.has_rows,
            f"--format {packing.format} stores no labels, so padding would be trained. Omit "
            "--sequence-multiple, or pass --format arrow or parquet.",
        ),
        (
            multiple > 1 and packing.strategy == "concat",
            "--strategy concat fills every row without padding. Omit --sequence-multiple, or "
            "choose another --strategy.",
        ),
        (
            multiple > 1 and packing.task == "preference",
            "--sequence-multiple cannot align the answers within a preference record. Omit it.",
        ),
        (
            seq_len % multiple,
            f"--seq-len {seq_len} must be a multiple of --sequence-multiple {multiple}. Pass "
            f"--seq-len {seq_len - seq_len % multiple or multiple}, for example.",
        ),
        (
            packing.uses_chat_template and packing.bos,
            "The chat template starts each conversation. Omit --bos.",
        ),
    ):
        if is_invalid:
            raise DistpackError(message)
