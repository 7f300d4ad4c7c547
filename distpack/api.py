"""The jobs as Python functions. Each flag is a keyword: `--seq-len 2048` is `seq_len=2048`."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from distpack.config import Command
from distpack.driver.job_config import build_job_config
from distpack.runtime.progress import escape_control_characters

if TYPE_CHECKING:
    from distpack.driver.job import Result
    from distpack.formats.comparison import Comparison

type Location = str | os.PathLike[str]
type Inputs = Location | Sequence[Location] | None


def run_command(command: Command, settings: Mapping[str, Any]) -> Result:
    """Validate `settings`, run the job, and print its summary unless `quiet` is set."""
    job = build_job_config(command, settings)
    # These import NumPy and numba, so they follow the validation of the settings.
    from distpack.driver.prestart import prestart_workers

    with prestart_workers(job):
        from distpack.driver.job import run_job

        result = run_job(job)
    if not job.execution.quiet:
        print(escape_control_characters(result.summary), flush=True)
    return result


def run(inputs: Inputs = None, output: Location | None = None, **settings: Any) -> Result:
    """Train a tokenizer on the input, then pack the same input with it.

    Args:
        inputs: Files, directories, globs or URIs. Omit it if `sources` or `config` lists them.
        output: The directory or URI to write.
        **settings: The options of `distpack run --help`, with underscores for hyphens.
            `vocab_size` and `seq_len` are required. `config` names a YAML job file, and
            `sources` is a list of dicts with the keys of a job file's sources.

    Returns:
        The packing statistics, ledger, manifest and summary of the output.

    Raises:
        DistpackError: If a setting or a record is invalid, or storage cannot be accessed.
    """
    return run_command("run", {"inputs": inputs, "output": output, **settings})


def train(inputs: Inputs = None, output: Location | None = None, **settings: Any) -> Result:
    """Train a tokenizer that `AutoTokenizer.from_pretrained(output)` loads.

    Args:
        inputs: Files, directories, globs or URIs. Omit it if `sources` or `config` lists them.
        output: The directory or URI to write.
        **settings: The options of `distpack train --help`, with underscores for hyphens, and
            `config` and `sources` as for `run`. `vocab_size` is required.

    Returns:
        The manifest and summary of the output.

    Raises:
        DistpackError: If a setting or a record is invalid, or storage cannot be accessed.
    """
    return run_command("train", {"inputs": inputs, "output": output, **settings})


def pack(inputs: Inputs = None, output: Location | None = None, **settings: Any) -> Result:
    """Encode the input with an existing tokenizer, and pack it into rows.

    Args:
        inputs: Files, directories, globs or URIs. Omit it if `sources` or `config` lists them.
        output: The directory or URI to write.
        **settings: The options of `distpack pack --help`, with underscores for hyphens, and
            `config` and `sources` as for `run`. `tokenizer` and `seq_len` are required.

    Returns:
        The packing statistics, ledger, manifest and summary of the output.

    Raises:
        DistpackError: If a setting or a record is invalid, or storage cannot be accessed.
    """
    return run_command("pack", {"inputs": inputs, "output": output, **settings})


def compare(inputs: Inputs = None, tokenizers: Inputs = None, **settings: Any) -> Comparison:
    """Measure tokenizers on a sample of each source, and print a table unless `quiet` is set.

    Args:
        inputs: Files, directories, globs or URIs, each of which is one source. Omit it if
            `sources` or `config` lists them.
        tokenizers: Tokenizer files, directories or Hub ids.
        **settings: The options of `distpack compare --help`, with underscores for hyphens, and
            `config` and `sources` as for `run`.

    Returns:
        The measurements of each tokenizer on each source.

    Raises:
        DistpackError: If a setting or a record is invalid, or storage cannot be accessed.
    """
    from distpack.driver.comparison import compare_tokenizers

    return compare_tokenizers({"inputs": inputs, "tokenizers": tokenizers, **settings})
