"""Renders the dataset card and the HTML report."""

from functools import cache
from typing import Any

import jinja2
import yaml

from distpack.formats.comparison import Comparison
from distpack.formats.manifest import Manifest, compute_shard_fingerprint
from distpack.formats.shard_reader import iter_shard_batches
from distpack.formats.vocabulary_report import VocabularyReport
from distpack.reporting import comparison as comparison_tables
from distpack.reporting.charts import build_line_chart
from distpack.reporting.health import iter_health_lines
from distpack.reporting.row_display import (
    DisplaySequence,
    iter_branches,
    list_display_tokens,
    read_display_rows,
)
from distpack.reporting.summary import iter_summary_lines, list_ledger_entries
from distpack.runtime.progress import escape_control_characters, format_count

# Limits on the sample rows of the report.
_MAX_ROWS = 3
_MAX_SEQUENCES_PER_ROW = 4
_MAX_TOKENS_PER_SEQUENCE = 250
_MAX_TOKEN_CHARACTERS = 28


def _escape_except_tabs(text: str) -> str:
    return "\t".join(map(escape_control_characters, text.split("\t")))


def _format_token(text: str) -> str:
    """Return the start of `text`, with a visible form of each space and unprintable character."""
    escaped_text = "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    ).replace(" ", "␣")
    is_long = len(escaped_text) > _MAX_TOKEN_CHARACTERS
    return escaped_text[:_MAX_TOKEN_CHARACTERS] + "…" * is_long


@cache
def _build_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("distpack.reporting"),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_count": format_count,
        "format_integer": "{:,}".format,
        "format_percent": "{:.2%}".format,
        "format_token": _format_token,
        "escape_control_characters": _escape_except_tabs,
    }
    return environment


def _describe_type(data_type: Any) -> Any:
    return {"list": str(data_type.value_type)} if data_type.num_fields else str(data_type)


def _describe_preference_features(directory: str, manifest: Manifest) -> list[dict[str, Any]]:
    """Return the columns for `load_dataset`, with `labels` declared as floating-point.

    No cross-entropy accepts such labels, so a trainer cannot mistake the rows for plain chat.
    """
    schema = next(iter_shard_batches(directory, manifest.shards[0])).schema
    types = {field.name: _describe_type(field.type.value_type) for field in schema} | {
        "labels": "float32"
    }
    return [{"name": name, "list": value_type} for name, value_type in types.items()]


def render_dataset_card(directory: str, manifest: Manifest) -> bytes:
    file_format = manifest.settings["format"]
    header: dict[str, Any] = {"tags": ["distpack"]}
    if manifest.splits:
        # `load_dataset` keys its cache on the config, and would return stale rows without this.
        description = f"rows {compute_shard_fingerprint(manifest.shards)}"
        data_files = [
            {"split": split, "path": f"data/{split}-*.{file_format}"} for split in manifest.splits
        ]
        header["configs"] = [
            {"config_name": "default", "description": description, "data_files": data_files}
        ]
        if manifest.settings["task"] == "preference":
            features = _describe_preference_features(directory, manifest)
            header["dataset_info"] = {"features": features}
    template = _build_environment().get_template("card.md")
    card = template.render(
        header=yaml.safe_dump(header),
        summary="\n".join(iter_summary_lines(manifest)),
        format=file_format,
        has_padding="sequence_multiple" in manifest.settings,
        task=manifest.settings["task"],
    )
    return card.encode()


def render_report(
    output_directory: str,
    manifest: Manifest,
    backend_tokenizer: Any,
    stage_seconds: dict[str, float],
    vocabulary: VocabularyReport | None = None,
) -> str:
    """Return the page, which includes each template in `templates/sections`, in name order."""

    def list_branches(sequence: DisplaySequence) -> list[tuple[str, list[tuple[str, bool]]]]:
        return [
            (label, list_display_tokens(backend_tokenizer, branch, _MAX_TOKENS_PER_SEQUENCE))
            for label, branch in iter_branches(sequence)
        ]

    rows = [
        [(sequence, list_branches(sequence)) for sequence in row[:_MAX_SEQUENCES_PER_ROW]]
        for row in read_display_rows(output_directory, manifest, _MAX_ROWS)
    ]
    environment = _build_environment()
    section_names = environment.list_templates(
        filter_func=lambda name: name.startswith("sections/") and name.endswith(".html")
    )
    return environment.get_template("report.html").render(
        section_names=section_names,
        output_directory=output_directory,
        vocabulary=vocabulary,
        build_line_chart=build_line_chart,
        manifest=manifest,
        stats=manifest.packing_stats,
        notes=manifest.notes + (manifest.training.notes if manifest.training else []),
        ledger=list_ledger_entries(manifest),
        health_lines=list(iter_health_lines(manifest)),
        stage_seconds=stage_seconds,
        rows=rows,
    )


def render_comparison(comparison: Comparison) -> str:
    tables = comparison_tables.list_metrics_tables(comparison)
    values = [
        metrics.bytes_per_token or 1 for table in tables for metrics in table.metrics.values()
    ]
    template = _build_environment().get_template("comparison.html")
    return template.render(
        notes=comparison_tables.list_notes(comparison),
        summary_rows=comparison_tables.list_summary_rows(comparison),
        tables=tables,
        column_titles=comparison_tables.COLUMN_TITLES,
        format_metrics=comparison_tables.format_metrics,
        max_bytes_per_token=max(values),
    )
