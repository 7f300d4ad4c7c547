"""Reads the outputs that `--after` names, and checks that a job can continue them."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from distpack import storage
from distpack.config import JobConfig, PackingConfig
from distpack.corpus.files import Corpus
from distpack.corpus.listing import get_relative_path
from distpack.driver.phase_inputs import match_phase_inputs
from distpack.errors import DistpackError
from distpack.formats.manifest import Manifest, compute_shard_fingerprint
from distpack.formats.phases import OWN_USAGE_PATH, VALIDATION_HASHES_PATH, Phase, PhaseFile
from distpack.formats.shard_reader import read_verified_file, read_verified_manifest
from distpack.stages.pack.history import EarlierPhase, History
from distpack.tokenizer.files import TokenizerFiles, load_tokenizer

_ENCODING_SPEC_KEYS = ("model", "added_tokens", "normalizer", "pre_tokenizer")


class _RunInfo(Struct):
    inputs: list[tuple[str, str]]
    versions: list[tuple[str, str | None]] = []  # release 0.1.0 wrote none
    earlier_phases: list[Phase] = []


class EarlierOutput(NamedTuple):
    directory: str
    manifest: Manifest
    phases: list[Phase]  # those that it continues, then its own


def _read_output(location: str, own_output: str) -> EarlierOutput:
    directory = storage.normalize_location(location)
    option = f"--after {storage.redact_uri(directory)}"
    if get_relative_path(directory, own_output) == "":
        raise DistpackError(f"{option} is this job's output. Choose another directory with -o.")
    manifest = read_verified_manifest(directory)
    if not manifest.shards:
        raise DistpackError(f"{option} has only a tokenizer. Pass it as --tokenizer instead.")
    if manifest.settings["format"] == "megatron":
        raise DistpackError(
            f"{option} has every document, and Megatron chooses among them while it trains, so "
            "there is no position to continue from. Pack the earlier phase in another --format."
        )
    run_info = storage.read_json_or_none(storage.join_location(directory, "run.json"), _RunInfo)
    if (
        run_info is None
        or len(run_info.inputs) != len(manifest.inputs)
        or [phase.fingerprint for phase in run_info.earlier_phases]
        != manifest.settings.get("after", [])
    ):
        raise DistpackError(
            f"{option} lacks its run.json, which identifies its input files. Copy it again, or "
            "run its job again with --overwrite."
        )
    versions = run_info.versions or [("", None)] * len(run_info.inputs)
    files = [
        PhaseFile(summary.name, summary.source, summary.records, signature, *version)
        for summary, (_, signature), version in zip(manifest.inputs, run_info.inputs, versions)
    ]
    shard_fingerprint = compute_shard_fingerprint(manifest.shards)
    fingerprint = storage.compute_fingerprint(shard_fingerprint, manifest.settings)
    epochs = [source.epochs for source in manifest.sources]
    phases = [*run_info.earlier_phases, Phase(fingerprint, manifest.settings, files, epochs)]
    return EarlierOutput(directory, manifest, phases)


def read_earlier_outputs(job: JobConfig) -> list[EarlierOutput]:
    return [_read_output(item, job.output) for item in (job.packing.after if job.packing else ())]


def list_earlier_settings(outputs: list[EarlierOutput]) -> list[dict[str, Any]]:
    return [phase.settings for output in outputs for phase in output.phases]


def inherit_settings(packing: PackingConfig, outputs: list[EarlierOutput]) -> PackingConfig:
    """Return `packing` with the validation amount of `outputs`, and by default their tokenizer."""
    if not outputs:
        return packing
    validation = packing.validation or outputs[0].manifest.settings["validation"]
    for output in outputs:
        if (amount := output.manifest.settings["validation"]) != validation:
            remedy = "Omit --validation" if packing.validation else "Name only one of them"
            origin = "this job" if packing.validation else "the first output of --after"
            raise DistpackError(
                f"{storage.redact_uri(output.directory)} was packed with --validation "
                f"{amount:.12g}, but {origin} has {validation:.12g}. All phases need the same "
                f"validation split, or one would train on that of another. {remedy}."
            )
    tokenizer = packing.tokenizer or outputs[0].directory
    return msgspec.structs.replace(packing, validation=validation, tokenizer=tokenizer)


def _check_tokenizer(output: EarlierOutput, tokenizer: TokenizerFiles) -> None:
    if output.manifest.fingerprints["tokenizer"] == storage.compute_fingerprint(tokenizer.text):
        return
    spec, location = load_tokenizer(output.directory).spec, storage.redact_uri(output.directory)
    for key in _ENCODING_SPEC_KEYS:
        if spec.get(key) != tokenizer.spec.get(key):
            raise DistpackError(
                f"--after {location} was encoded with another tokenizer: the {key} entries of "
                f"their tokenizer.json differ. Pass --tokenizer {location}."
            )


def build_history(
    outputs: list[EarlierOutput], corpus: Corpus, tokenizer: TokenizerFiles | None
) -> History:
    """Return each phase of `outputs` once, after checking their tokenizers and inputs."""
    phases: dict[str, EarlierPhase] = {}
    hash_arrays, content_hashes = [np.zeros(0, np.uint64)], dict[str, str]()
    for output in outputs:
        assert tokenizer
        _check_tokenizer(output, tokenizer)
        files = {file.path: file for file in output.manifest.files}
        if hashes_file := files.get(VALIDATION_HASHES_PATH):
            data = read_verified_file(output.directory, hashes_file)
            hash_arrays.append(np.frombuffer(data, "<u8"))
        for phase in output.phases:
            if phase.fingerprint in phases:
                continue
            is_own = phase is output.phases[-1]
            usage_file = files.get(OWN_USAGE_PATH if is_own else phase.usage_path)
            shards = [shard for shard in output.manifest.shards if shard.split == "train"]
            label = ("" if is_own else "a phase before ") + storage.redact_uri(output.directory)
            matches = match_phase_inputs(phase, label, corpus, content_hashes)
            phases[phase.fingerprint] = EarlierPhase(
                phase, label, output.directory, usage_file or shards, matches
            )
    sorted_phases = [phases[fingerprint] for fingerprint in sorted(phases)]
    return History(sorted_phases, np.unique(np.concatenate(hash_arrays)))
