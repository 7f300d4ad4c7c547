"""Runs the stages of one job in order, and writes the files that describe its output."""

import json
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from msgspec import Struct

from distpack import storage
from distpack.config import JobConfig, PackingConfig
from distpack.corpus import cache_keys
from distpack.corpus.read_totals import RejectedRecords, check_not_empty
from distpack.corpus.signatures import check_files_unchanged
from distpack.driver import input_versions
from distpack.driver.dry_run import format_scratch_estimate, iter_dry_run_lines
from distpack.driver.input_summary import iter_input_lines
from distpack.driver.kept_field_checks import check_kept_fields
from distpack.driver.repacking import check_output_vocabularies
from distpack.driver.runner_selection import open_runner
from distpack.driver.validation import ValidatedJob, validate_job
from distpack.formats.curation import REMOVED_TABLE_PATH
from distpack.formats.flat_tokens import get_flat_dtype_name
from distpack.formats.manifest import FORMAT_VERSION, Manifest, TrainingReport
from distpack.formats.stats import Ledger, PackingStats
from distpack.formats.vocabulary_report import VocabularyReport
from distpack.kernels.cache import has_compiled_kernels
from distpack.kernels.jit import on_compilation
from distpack.output.directory import OutputDirectory
from distpack.reporting import pages
from distpack.reporting.summary import iter_summary_lines
from distpack.runtime.actor_pool import ActorPool
from distpack.runtime.progress import Progress, format_count
from distpack.runtime.recovery import run_rebuilding_corrupt_files
from distpack.runtime.runner import Runner
from distpack.stages.curation.stage import curate_corpus, iter_curation_notes, needs_curation
from distpack.stages.encode import encode_input_splits
from distpack.stages.pack import megatron
from distpack.stages.pack.stage import Packer
from distpack.stages.pack.summary import summarize_pack
from distpack.stages.train import train_tokenizer
from distpack.stages.training_sample import is_sampled
from distpack.tokenizer.files import TokenizerFiles, get_id_dtype
from distpack.trainers.options import UnigramOptions

logger = logging.getLogger(__name__)

_SAMPLING_REVISION = 1
_UNIGRAM_REVISION = 1
_COMPILATION_MESSAGE = "Compiling the kernels that this job needs. Later jobs will reuse them."


@dataclass(frozen=True)
class Result:
    """The outcome of `run`, `train` or `pack`. After a dry run, only `summary` has content.

    Attributes:
        output: The absolute path or URI of the output.
        manifest: The content of its manifest.json.
        summary: The text that the job prints when it ends.
    """

    output: str
    manifest: Manifest
    summary: str

    @property
    def stats(self) -> PackingStats:
        """The row count and packing efficiency, over all splits."""
        return self.manifest.packing_stats

    @property
    def ledger(self) -> Ledger:
        """The counts that account for every record, document and token."""
        return self.manifest.ledger


class TokenizerCommit(Struct, omit_defaults=True):
    text: str
    config: dict[str, object]
    report: TrainingReport
    vocabulary: VocabularyReport | None = None


class _JobExecution:
    """The state that the stages of one job share."""

    def __init__(
        self,
        validated_job: ValidatedJob,
        output_directory: OutputDirectory,
        runner: Runner,
        progress: Progress,
    ) -> None:
        self._validated_job, self._job = validated_job, validated_job.job
        self._output_directory, self._runner, self._progress = output_directory, runner, progress
        user_cache = self._job.execution.cache
        self._user_cache = storage.normalize_location(user_cache) if user_cache else None
        self._cache_directory = self._user_cache or output_directory.scratch_directory
        self._manifest = Manifest(FORMAT_VERSION, validated_job.settings, {})
        self._rejects = RejectedRecords([], [], [])
        self._curation_files: dict[str, Iterable[bytes]] = {}
        self._phase_files: dict[str, bytes] = {}
        self._vocabulary: VocabularyReport | None = None

    def run_stages(self, start_time: float) -> Manifest:
        corpus = self._validated_job.corpus
        file_by_source = dict(zip(corpus.file_source_indices, corpus.files))
        self._output_directory.check_paths_visible(
            self._runner, [file.location for file in file_by_source.values()], self._user_cache
        )
        corpus.files = cache_keys.add_content_hashes(corpus.files, self._user_cache, self._runner)
        input_versions.discard_stale_job_state(
            self._output_directory, self._validated_job.read_files
        )
        if needs_curation(self._job):
            self._curate_corpus()
        tokenizer = self._validated_job.tokenizer or self._train_tokenizer()
        if packing := self._job.packing:
            self._encode_and_pack(packing, tokenizer)
            tokenizer = tokenizer.with_boundary_roles(packing.bos, packing.eos)
            if any(shard.row_index for shard in self._manifest.shards):
                self._manifest.pad_id = tokenizer.pad_id
            if packing.format == "bin":
                self._manifest.dtype = get_flat_dtype_name(get_id_dtype(tokenizer.spec))
        check_files_unchanged(self._validated_job.read_files)
        self._write_metadata_files(tokenizer)
        self._commit_output(tokenizer, start_time)
        return self._manifest

    def _curate_corpus(self) -> None:
        """Make the corpus leave out duplicate and contaminated documents from here on."""
        validated_job = self._validated_job
        self._manifest.curation, self._curation_files[REMOVED_TABLE_PATH] = curate_corpus(
            validated_job.corpus,
            validated_job.reference_files,
            validated_job.encodings,
            validated_job.tokenizer,
            self._cache_directory,
            self._output_directory.scratch_directory,
            self._runner,
            self._progress,
        )

    def _train_tokenizer(self) -> TokenizerFiles:
        validated_job, job = self._validated_job, self._job
        assert job.training and validated_job.blueprint
        key = _compute_job_key(validated_job, validated_job.training_key)
        commit_location = storage.join_location(
            self._output_directory.scratch_directory, f"tokenizer-{key}.json"
        )
        if job.packing and (commit := storage.read_json_or_none(commit_location, TokenizerCommit)):
            logger.info("Reusing the tokenizer that an earlier run of this job trained.")
            self._manifest.training, self._vocabulary = commit.report, commit.vocabulary
            return TokenizerFiles(commit.text, commit.config)
        with ActorPool(self._runner) as pool:
            tokenizer, report, self._vocabulary, self._rejects = train_tokenizer(
                validated_job.corpus,
                job.training,
                validated_job.blueprint,
                self._cache_directory,
                pool,
                self._progress,
            )
        if job.packing:
            commit = TokenizerCommit(tokenizer.text, tokenizer.config, report, self._vocabulary)
            storage.write_checksummed_json(commit_location, commit)
        self._manifest.training = report
        return tokenizer

    def _encode_and_pack(self, packing: PackingConfig, tokenizer: TokenizerFiles) -> None:
        validated_job, input_config = self._validated_job, self._job.input
        corpus, runner, progress = validated_job.corpus, self._runner, self._progress
        policies = validated_job.build_policies(tokenizer)
        input_splits = cache_keys.assign_token_cache_keys(
            corpus.build_input_splits(), input_config.skip_bad, self._cache_directory
        )
        encoded = encode_input_splits(
            input_splits,
            tokenizer,
            validated_job.encodings,
            input_config.skip_bad,
            self._cache_directory,
            runner,
            progress,
        )
        read_stats = [commit.read_stats for commit in encoded.task_commits]
        directories = [encoded.directories[split.source_index] for split in input_splits]
        self._rejects = RejectedRecords(input_splits, read_stats, directories)
        check_not_empty(sum(len(commit.chunks) for commit in encoded.task_commits), self._rejects)
        pad_id = tokenizer.with_boundary_roles(packing.bos, packing.eos).pad_id
        output_directory = self._output_directory
        packer = Packer(
            corpus, packing, policies, encoded, output_directory, runner, progress, pad_id
        )
        plan = packer.plan_splits(validated_job.history)
        self._phase_files = plan.files
        output = packer.write_shards(plan)
        self._manifest = summarize_pack(self._manifest, corpus, packing, encoded, plan, output)

    def _write_metadata_files(self, tokenizer: TokenizerFiles) -> None:
        """Write the deterministic files other than shards, and list them in the manifest."""
        manifest, packing = self._manifest, self._job.packing
        manifest.fingerprints["tokenizer"] = storage.compute_fingerprint(tokenizer.text)
        manifest.fingerprints["settings"] = storage.compute_fingerprint(manifest.settings)
        if encoding := next((e for e in self._validated_job.encodings if e.template), None):
            manifest.fingerprints["template"] = storage.compute_fingerprint(encoding)
        files: dict[str, Iterable[bytes]] = {
            name: [data] for name, data in (tokenizer.serialize_files() | self._phase_files).items()
        }
        files |= self._curation_files
        if any(read_stats.rejected_count for read_stats in self._rejects.read_stats):
            records = self._rejects.iter_records()
            files["rejects.jsonl"] = (json.dumps(record).encode() + b"\n" for record in records)
        if manifest.ledger.rejected_records:
            manifest.notes.append("The rejected records are in rejects.jsonl.")
        if packing:
            directory = self._output_directory.write_directory
            files["README.md"] = [pages.render_dataset_card(directory, manifest)]
        if packing and packing.format == "megatron":
            for split, name in (("train", "blend.txt"), ("validation", "blend-validation.txt")):
                if blend := megatron.compute_blend(manifest, split):
                    files[name] = [f"{weight:.9g} {prefix}\n".encode() for weight, prefix in blend]
        self._output_directory.add_files(manifest, files)

    def _commit_output(self, tokenizer: TokenizerFiles, start_time: float) -> None:
        corpus, output = self._validated_job.corpus, self._output_directory.write_directory
        total_seconds = round(time.perf_counter() - start_time, 3)
        seconds = {**self._progress.stage_seconds, "total": total_seconds}
        run_metadata = {
            "seconds": seconds,
            "runner": self._runner.name,
            "workers": self._runner.get_cpu_count(),
            # People publish the output directory, so it contains no absolute path.
            "output": storage.get_path(self._job.output).rpartition("/")[2],
            "inputs": [(file.name, file.signature) for file in corpus.files],
            "versions": input_versions.list_versions(self._validated_job.read_files),
            "hub_inputs": corpus.hub_locations,
            "unread": corpus.skipped_file_names,
            "held_out": corpus.held_out_names,
        }
        if earlier_phases := self._validated_job.history.phases:
            run_metadata["earlier_phases"] = [earlier.phase for earlier in earlier_phases]
        report = pages.render_report(
            output, self._manifest, tokenizer.backend_tokenizer, seconds, self._vocabulary
        )
        self._output_directory.commit_output(self._manifest, run_metadata, report)


def _compute_job_key(validated_job: ValidatedJob, key: str) -> str:
    """Return `key`, changed only for sampling and Unigram training, whose results changed."""
    if validated_job.blueprint and isinstance(validated_job.blueprint.options, UnigramOptions):
        key = storage.compute_fingerprint(key, "unigram", _UNIGRAM_REVISION)
    packing = validated_job.job.packing
    if is_sampled(validated_job.corpus) or (packing and packing.token_budget):
        return storage.compute_fingerprint(key, _SAMPLING_REVISION)
    return key


def _write_output(
    validated_job: ValidatedJob, progress: Progress, start_time: float
) -> tuple[Manifest, str]:
    """Run the job unless its output exists. Return the manifest and the summary's last line."""
    job, key = validated_job.job, _compute_job_key(validated_job, validated_job.key)
    with OutputDirectory(
        job.output, key, job.execution.scratch, job.execution.overwrite
    ) as output_directory:
        manifest = output_directory.finished_manifest
        status = "Nothing to do: this job has already finished in"
        if manifest is None:
            scratch_directory = output_directory.scratch_directory
            progress.log_message(format_scratch_estimate(validated_job, scratch_directory))
            with open_runner(validated_job) as runner:
                progress.stage_seconds["start"] = round(time.perf_counter() - start_time, 3)
                progress.health_check = output_directory.check_lease
                arguments = validated_job, output_directory, runner, progress
                manifest = run_rebuilding_corrupt_files(
                    lambda: _JobExecution(*arguments).run_stages(start_time)
                )
                cpus = format_count(runner.get_cpu_count(), "CPU")
            seconds = time.perf_counter() - start_time
            status = f"Finished in {seconds:.1f} s on the {runner.name} runner with {cpus}:"
        else:
            input_versions.check_finished_output_is_current(job.output, validated_job.read_files)
        output_directory.delete_job_state()
    return manifest, f"{status} {storage.redact_uri(job.output)}"


def run_job(job: JobConfig) -> Result:
    start_time, progress = time.perf_counter(), Progress(job.execution.quiet)

    @cache  # so that it prints at most once
    def announce_compilation() -> None:
        progress.log_message(_COMPILATION_MESSAGE)

    if not has_compiled_kernels():  # Ray workers cannot announce it themselves
        announce_compilation()
    with on_compilation(announce_compilation):
        validated_job = validate_job(job)
        check_kept_fields(validated_job)
        if "tokens" in validated_job.tasks and (tokenizer := validated_job.tokenizer):
            check_output_vocabularies(validated_job.corpus, tokenizer.backend_tokenizer)
        input_lines = iter_input_lines(validated_job.corpus)
        if job.execution.dry_run:
            manifest = Manifest(FORMAT_VERSION, validated_job.settings, {})
            lines = [*iter_dry_run_lines(validated_job), *input_lines]
            lines += iter_curation_notes(job, validated_job.reference_files)
        else:
            manifest, status_line = _write_output(validated_job, progress, start_time)
            lines = [*iter_summary_lines(manifest), *input_lines, status_line]
    return Result(job.output, manifest, "\n".join(lines))
