"""The `distpack` command. The options of its jobs are generated from the config classes."""

import argparse
import gc
import io
import json
import os
import signal
import sys
import textwrap
from collections.abc import Container, Iterable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple, NoReturn

from msgspec import Struct, inspect

import distpack
from distpack.api import compare, run_command
from distpack.config import (
    CONFIG_CLASSES,
    Command,
    ComparisonConfig,
    ExecutionConfig,
    InputConfig,
    PackingConfig,
    Source,
    TrainingConfig,
    format_flag,
)
from distpack.driver.comparison_config import INPUT_SETTING_NAMES
from distpack.errors import DistpackError, redact_secrets
from distpack.runtime.progress import escape_control_characters
from distpack.runtime.runner import GC_THRESHOLD


class _CountOption(NamedTuple):
    flag: str
    default: int
    description: str


_JOB_COMMANDS: dict[Command, str] = {
    "run": "train a tokenizer, then pack the same text with it",
    "train": "train a tokenizer",
    "pack": "encode and pack with an existing tokenizer",
}
_OUTPUT_COMMANDS: dict[str, tuple[str, list[_CountOption]]] = {
    "inspect": (
        "show an output's statistics and some decoded rows",
        [
            _CountOption("--rows", 2, "number of rows to show"),
            _CountOption("--start", 0, "index of the first row"),
            _CountOption("--tokens", 120, "number of tokens to show of each sequence"),
        ],
    ),
    "verify": ("check an output's checksums and ledger", []),
    "generate": (
        "continue validation prompts with a model, beside their true continuations",
        [
            _CountOption("--prompts", 4, "number of prompts to continue"),
            _CountOption("--prompt-tokens", 32, "number of tokens of a text to prompt with"),
            _CountOption("--new-tokens", 32, "number of tokens to generate"),
        ],
    ),
}
_GROUP_TITLES = {
    TrainingConfig: "tokenizer training",
    PackingConfig: "packing",
    ComparisonConfig: "comparison",
    InputConfig: "input",
    ExecutionConfig: "execution",
}


class _Setting(NamedTuple):
    name: str
    value_type: inspect.Type
    default: Any
    description: str
    metavar: str
    group_title: str | None


def _list_settings(config_class: type[Struct]) -> list[_Setting]:
    struct_type, settings = inspect.type_info(config_class), []
    assert isinstance(struct_type, inspect.StructType)
    for field in struct_type.fields:
        assert isinstance(field.type, inspect.Metadata) and field.type.extra
        value_type = field.type.type
        if isinstance(value_type, inspect.UnionType):  # the value's type, then None
            value_type = value_type.types[0]
        settings.append(_Setting(field.name, value_type, field.default, **field.type.extra))
    return settings


def _add_option(group: argparse._ArgumentGroup, setting: _Setting) -> None:
    options: dict[str, Any] = {"metavar": setting.metavar}
    match setting.value_type:
        case inspect.BoolType():
            action = argparse.BooleanOptionalAction if setting.default else "store_true"
            options = {"action": action, "default": None}
        case inspect.LiteralType(values=values):
            options = {"choices": values}
        case inspect.VarTupleType():
            options["nargs"] = "*"
        case inspect.DictType():
            options["type"] = json.loads
    description, default = setting.description, setting.default
    if default not in (None, False, (), inspect.NODEFAULT):
        description += f" (default: {' '.join(default) if isinstance(default, tuple) else default})"
    group.add_argument(format_flag(setting.name), help=description, **options)


def _format_source_keys() -> str:
    lines = ["keys of each item under `sources:` in a --config file:"]
    for setting in _list_settings(Source):
        prefix = f"  {setting.name:<22}"
        lines += textwrap.wrap(
            setting.description, 78, initial_indent=prefix, subsequent_indent=" " * len(prefix)
        )
    return "\n".join(lines)


def _add_job_arguments(parser: argparse.ArgumentParser, command: Command) -> None:
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="files, directories, globs or URIs"
    )
    parser.add_argument("-o", "--output", metavar="OUT", help="directory or URI to write")
    parser.add_argument("--config", metavar="FILE", help="YAML with settings and weighted sources")
    _add_settings(parser, CONFIG_CLASSES[command])


def _add_settings(
    parser: argparse.ArgumentParser,
    config_classes: Iterable[type[Struct]],
    omitted_names: Container[str] = (),
) -> None:
    groups: dict[str, argparse._ArgumentGroup] = {}
    for config_class in config_classes:
        for setting in _list_settings(config_class):
            if setting.name in omitted_names:
                continue
            title = setting.group_title or _GROUP_TITLES[config_class]
            if title not in groups:
                groups[title] = parser.add_argument_group(title)
            _add_option(groups[title], setting)


def _add_tokenizer_commands(subparsers: argparse._SubParsersAction) -> None:
    description = "measure tokenizers on a sample of each source"
    parser = subparsers.add_parser(
        "compare",
        help=description,
        description=description,
        usage="distpack compare INPUT... --tokenizers TOKENIZER... [options]",
        allow_abbrev=False,
        suggest_on_error=True,
    )
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="a source: a file, directory, glob or URI"
    )
    parser.add_argument("--config", metavar="FILE", help="job file whose sources to measure")
    omitted_names = set(InputConfig.__struct_fields__).difference(INPUT_SETTING_NAMES)
    parser.add_argument(
        "--skip-bad", action="store_true", default=None, help="count and skip invalid records"
    )
    _add_settings(parser, (ComparisonConfig, InputConfig), omitted_names | {"skip_bad"})

    description = "write a tokenizer in the format of another library"
    parser = subparsers.add_parser("export", help=description, description=description)
    parser.add_argument("tokenizer", metavar="TOKENIZER", help="a file, directory or Hub id")
    parser.add_argument("--format", required=True, choices=["tiktoken"], help="format to write")
    parser.add_argument(
        "-o", "--output", required=True, metavar="DIR", help="directory or URI to write"
    )


def _parse_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected an integer of at least 0, got {text!r}")
    return int(text)


class _RedactingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact_secrets(message))


def _build_parser() -> argparse.ArgumentParser:
    parser = _RedactingParser(prog="distpack", description=distpack.__doc__, suggest_on_error=True)
    parser.add_argument("--version", action="version", version=distpack.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command, description in _JOB_COMMANDS.items():
        subparser = subparsers.add_parser(
            command,
            help=description,
            description=description,
            usage=f"distpack {command} INPUT... -o OUT [options]",
            epilog=_format_source_keys(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            suggest_on_error=True,
        )
        _add_job_arguments(subparser, command)
    _add_tokenizer_commands(subparsers)
    for name, (description, count_options) in _OUTPUT_COMMANDS.items():
        subparser = subparsers.add_parser(name, help=description, description=description)
        subparser.add_argument("output", metavar="OUT", help="a finished output")
        if name == "inspect":
            subparser.add_argument(
                "--split", metavar="NAME", help="train or validation (default: both, in that order)"
            )
            subparser.add_argument(
                "--records",
                nargs="+",
                metavar="INPUT",
                help="print each sequence's whole record, read from these inputs of the job",
            )
        if name == "generate":
            subparser.add_argument(
                "--model", required=True, help="directory or hub id of a causal model"
            )
        for option in count_options:
            subparser.add_argument(
                option.flag,
                type=_parse_count,
                default=option.default,
                metavar="N",
                help=f"{option.description} (default: {option.default})",
            )
    subparsers.add_parser("compile", help="compile the kernels now, so that no job waits for them")
    return parser


def _print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(escape_control_characters(line))


def _dispatch_command(command: str, arguments: dict[str, Any]) -> int:
    """Run one command, and return its exit status."""
    match command:
        case "run" | "train" | "pack":
            run_command(command, arguments)
        case "compare":
            compare(**arguments)
        case "export":
            from distpack.driver.export import export_to_tiktoken

            _print_lines(export_to_tiktoken(arguments["tokenizer"], arguments["output"]))
        case "inspect":
            from distpack.driver.inspection import iter_inspect_lines

            _print_lines(iter_inspect_lines(**arguments))
        case "generate":
            if not (find_spec("torch") and find_spec("transformers")):
                raise DistpackError(
                    "generate needs torch and transformers: install the torch extra."
                )
            from distpack.loading.generation import generate_lines

            _print_lines(generate_lines(**arguments))
        case "verify":
            problems = distpack.verify(arguments["output"])
            _print_lines(problems or ["Every checksum matches, and the ledger balances."])
            return int(bool(problems))
        case "compile":
            from distpack.driver.precompile import compile_kernels

            print(f"The kernels are compiled, in {compile_kernels()}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    # Idle BLAS threads cost start-up time, and no job multiplies matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(GC_THRESHOLD)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = vars(_build_parser().parse_args(argv))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _dispatch_command(arguments.pop("command"), arguments)
    except DistpackError as error:
        print(f"distpack: {escape_control_characters(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("distpack: Interrupted. Run the same command to resume.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    finally:
        gc.freeze()  # collecting the libraries' objects at exit would take half a second
