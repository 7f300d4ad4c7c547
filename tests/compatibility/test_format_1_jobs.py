"""Outputs, caches, fingerprints and seeded orders of format version 1 must stay valid.

Release 0.1.0 wrote `format-1-jobs` and computed the golden values in this file. Never regenerate
either: stored datasets and checkpoints depend on them. The fixture directory holds:

    inputs/        the records, tokenizer and chat template that the jobs read
    outputs/NAME/  the output of each job in `JOBS`, without report.html, and with neutral paths
                   in run.json
    caches/NAME/   the cache that the job wrote
    stopped/       the output directory of `STOPPED_JOB` after the shuffle and the first shard
    lease.json     a serialized lease holder, with a neutral host name
"""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import msgspec
import pyarrow as pa
import pytest
from pyarrow import parquet
from support.jobs import run_job as run_local_job

import distpack
from distpack import storage
from distpack.corpus.reader import InputSplitReader
from distpack.driver.job import TokenizerCommit
from distpack.formats.manifest import Manifest
from distpack.output.directory import _Journal as Journal
from distpack.output.lease import LeaseHolder
from distpack.stages.count import CountCommit
from distpack.stages.encode import EncodeCommit
from distpack.stages.pack.shards import ShardCommit
from distpack.stages.pack.shuffle import ShuffleCommit
from distpack.storage import write_checksummed_json, write_json

FIXTURES = Path(__file__).with_name("format-1-jobs")
OUTPUTS = FIXTURES / "outputs"

# Paths are relative to `inputs/`.
PACK = {"tokenizer": "tokenizer", "seq_len": 64}
CHAT = {**PACK, "chat_template": "template.jinja", "seq_len": 128}
SOURCES = [
    {"name": "prose", "path": "prose.jsonl", "weight": 0.6},
    {"name": "code", "path": "code.jsonl", "weight": 0.4, "text_field": "body", "replay": True},
]
# name: (command, inputs, settings)
JOBS = {
    "chat": ("pack", "chats.jsonl", {**CHAT, "task": "chat", "template_args": {"prefix": "> "}}),
    "preference": ("pack", "preferences.jsonl", {**CHAT, "task": "preference"}),
    "parquet": ("pack", "prose.jsonl", {**PACK, "format": "parquet", "seq_len": 32}),
    "megatron": (
        "pack",
        None,
        {"tokenizer": "tokenizer", "sources": SOURCES, "format": "megatron", "validation": 0.25},
    ),
    "rejects": ("run", "invalid.jsonl", {"vocab_size": 270, "seq_len": 64, "skip_bad": True}),
    "mix": (
        "pack",
        None,
        {**PACK, "sources": SOURCES, "validation": 0.25, "shard_tokens": 256, "seed": 7},
    ),
    "labels": ("pack", "labels.jsonl", {**PACK, "seq_len": 16, "eos": "<|endoftext|>"}),
    "resumed": ("run", "short.jsonl", {"vocab_size": 270, "seq_len": 16, "shard_tokens": 48}),
}
STOPPED_JOB = "resumed"
# Release 0.1.0 could mislabel the records of these tasks, so its results must not be reused.
RECOMPUTED_JOBS = ("chat", "preference", "labels")
REUSED_JOBS = [name for name in JOBS if name not in RECOMPUTED_JOBS]

RUN_FINGERPRINTS = {
    "bpe": "14d4cdf9e6367534e9d03211c2f23342",
    "wordpiece": "14c466d6a658a0a994c66189ce7d976b",
    "wordlevel": "59a274951ba4ec9ef9ba68a14fc099bd",
    "unigram": "a787ff3e5a06ba24068f48053d9d77c9",  # changed with its vocabulary, after 0.1.0
}
# Golden values of the `mix` job. Sequences are (source, record, offset); documents omit the offset.
FIRST_SEQUENCE_OF_EACH_ROW = [
    (0, 3, 0),
    (1, 1, 0),
    (1, 0, 0),
    (0, 1, 64),
    (0, 4, 0),
    (1, 2, 0),
    (0, 1, 0),
    (0, 0, 0),
    (0, 5, 0),
    (0, 13, 0),
]
VALIDATION_DOCUMENTS = [(0, 8), (0, 14), (1, 4), (1, 6), (1, 7), (1, 9)]
MASKING_DIGESTS = {
    "bert": "3cfca2f285c76af17e0d0c83e7950f4f",
    "diffusion": "5eef05adfa5b7297870350fe8b6b299e",
}
LOADER_ROW_INDICES = [
    [2, 0, 1, 5],
    [3, 4, 7, 9],
    [6, 8, -1, -1],
    [0, 1, 2, 3],
    [5, 4, 7, 8],
    [6, 9, -1, -1],
]
LOADER_STATE = {
    "step": 2,
    "dataset": "8f25967875d60eb4f22ecf79895d22fc",
    "global_batch_size": 4,
    "seed": 5,
    "shuffle": True,
}


@pytest.fixture(autouse=True)
def copy_inputs(tmp_path, monkeypatch):
    """Work in a copy of the inputs, with the modification time that their signatures recorded."""
    input_directory = shutil.copytree(FIXTURES / "inputs", tmp_path / "inputs")
    for path in input_directory.rglob("*"):
        os.utime(path, (0, 0))
    monkeypatch.chdir(input_directory)


@pytest.fixture
def forbid_input_reads(monkeypatch):
    def fail_read(reader):
        pytest.fail("The job read an input split whose result is already committed.")

    monkeypatch.setattr(InputSplitReader, "__iter__", fail_read)


def run_fixture_job(name, output_directory, **overrides):
    command, inputs, settings = JOBS[name]
    return run_local_job(command, inputs, output_directory, **settings, **overrides)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_json(path):
    return json.loads(path.read_bytes())


def assert_matches_fixture(name, output_directory):
    """Compare the job fingerprint, the tokenizer, the shards and the Megatron blend files."""
    actual, expected = read_files(output_directory), read_files(OUTPUTS / name)
    if name == "megatron":  # its file names have since gained a content fingerprint
        pattern = r"(?<=-\d{5})-[0-9a-f]{16}\b"
        actual = {
            re.sub(pattern, "", path): re.sub(pattern.encode(), b"", data)
            for path, data in actual.items()
        }
    assert actual.keys() - {"report.html"} == expected.keys()
    has_same_key = json.loads(actual["run.json"])["key"] == json.loads(expected["run.json"])["key"]
    assert has_same_key == (name in REUSED_JOBS)
    for key in ("settings", "fingerprints", "stats", "ledger", "sources", "training", "inputs"):
        value, expected_value = (
            json.loads(actual["manifest.json"])[key],
            read_manifest_json(name)[key],
        )
        if key == "fingerprints":  # that of the template is the cache key's encoding settings
            value["template"] = expected_value["template"] = None
        assert value == expected_value, key
    if "blend-validation.txt" in expected:  # release 0.1.0 weighted it by size, not by the mix
        expected["blend-validation.txt"] = expected["blend.txt"].replace(b"train-", b"validation-")
    for path in filter(lambda path: path.startswith(("data/", "tokenizer", "blend")), expected):
        if path.endswith(".parquet"):
            actual_file = parquet.ParquetFile(pa.BufferReader(actual[path]))
            expected_file = parquet.ParquetFile(pa.BufferReader(expected[path]))
            # The footer records the pyarrow version, so bytes are comparable only within one.
            if actual_file.metadata.created_by != expected_file.metadata.created_by:
                assert actual_file.read().equals(expected_file.read()), path
                continue
        assert actual[path] == expected[path], path


def read_manifest_json(name):
    return read_json(OUTPUTS / name / "manifest.json")


def list_sequences(split):
    """Return `(source, record, offset)` for each sequence of each row in the `mix` fixture job."""
    run_fixture_job("mix", Path("../output"))
    return [
        list(zip(*(row[name].tolist() for name in ("seq_source", "seq_record", "seq_offset"))))
        for row in distpack.PackedDataset("../output", split)
    ]


def create_loader(**options):
    return distpack.Loader(OUTPUTS / "mix", 4, rank=0, world_size=1, epochs=2, seed=5, **options)


def compute_masking_digest(style):
    digest = hashlib.sha256()
    for view in create_loader(masking=distpack.Masking(style, token="<mask>")):
        ports = view.token_ids, view.mask_labels, view.mask_weights.astype(float).round(4)
        digest.update(json.dumps([port.tolist() for port in ports]).encode())
    return digest.hexdigest()[:32]


def compute_job_fingerprint(model):
    run_local_job("run", "prose.jsonl", f"../{model}", model=model, vocab_size=320, seq_len=64)
    return read_json(Path(f"../{model}/run.json"))["key"]


@pytest.mark.parametrize("name", JOBS)
def test_output_verifies(name):
    assert distpack.verify(OUTPUTS / name) == []


@pytest.mark.parametrize("name", [name for name in JOBS if name != "megatron"])
def test_loader_yields_every_token(name):
    manifest, token_count = read_manifest_json(name), 0
    for split in manifest["splits"]:
        dataset = distpack.PackedDataset(OUTPUTS / name, split)
        for view in distpack.Loader(dataset, 4, rank=0, world_size=1):
            token_count += (view.kinds > 0).sum()
    assert token_count == manifest["ledger"]["packed_tokens"] > 0


@pytest.mark.parametrize("name", JOBS)
def test_rerun_writes_identical_tokenizer_and_shards(name, tmp_path):
    run_fixture_job(name, tmp_path / "output")
    assert_matches_fixture(name, tmp_path / "output")


@pytest.mark.parametrize("name", [name for name in REUSED_JOBS if name != STOPPED_JOB])
def test_cache_is_reused_without_reading_input(name, tmp_path, forbid_input_reads):
    cache_directory = shutil.copytree(FIXTURES / "caches" / name, tmp_path / "cache")
    run_fixture_job(name, tmp_path / "output", cache=cache_directory)
    assert_matches_fixture(name, tmp_path / "output")
    assert read_files(cache_directory) == read_files(FIXTURES / "caches" / name)


@pytest.mark.parametrize("name", RECOMPUTED_JOBS)
def test_cache_that_may_be_mislabeled_is_recomputed(name, tmp_path):
    cache_directory = shutil.copytree(FIXTURES / "caches" / name, tmp_path / "cache")
    run_fixture_job(name, tmp_path / "output", cache=cache_directory)
    assert_matches_fixture(name, tmp_path / "output")
    assert len(list(cache_directory.glob("tokens-1/*"))) == 2


def test_cached_rejects_are_written_to_output(tmp_path, forbid_input_reads):
    cache_directory = shutil.copytree(FIXTURES / "caches/rejects", tmp_path / "cache")
    run_fixture_job("rejects", tmp_path / "output", cache=cache_directory)
    expected = (OUTPUTS / "rejects/rejects.jsonl").read_bytes()
    assert (tmp_path / "output/rejects.jsonl").read_bytes() == expected


@pytest.mark.parametrize("name", REUSED_JOBS)
def test_finished_job_is_not_run_again(name, tmp_path, forbid_input_reads):
    output_directory = shutil.copytree(OUTPUTS / name, tmp_path / "output")
    run_fixture_job(name, output_directory)
    assert read_files(output_directory) == read_files(OUTPUTS / name)


def test_stopped_job_resumes_without_repeating_committed_tasks(
    tmp_path, monkeypatch, forbid_input_reads
):
    output_directory = shutil.copytree(FIXTURES / "stopped", tmp_path / "output")
    first_shard = output_directory / "data/train-00000.arrow"
    os.utime(first_shard, (0, 0))
    written_types = []

    def record_write(location, value):
        written_types.append(type(value))
        write_checksummed_json(location, value)

    monkeypatch.setattr(storage, write_checksummed_json.__name__, record_write)
    result = run_fixture_job(STOPPED_JOB, output_directory)
    assert not {CountCommit, TokenizerCommit, EncodeCommit, ShuffleCommit} & set(written_types)
    assert written_types.count(ShardCommit) == len(result.manifest.shards) - 1 > 0
    assert first_shard.stat().st_mtime == 0
    assert_matches_fixture(STOPPED_JOB, output_directory)


@pytest.mark.parametrize(
    ("struct_type", "pattern"),
    [
        (CountCommit, "**/counts-1/*/*.json"),
        (EncodeCommit, "**/tokens-1/*/*.json"),
        (ShuffleCommit, "stopped/.distpack/scratch/scatter-*/**/*.json"),
        (ShardCommit, "stopped/.distpack/shards/*.json"),
        (Journal, "stopped/.distpack/journal/*"),
        (TokenizerCommit, "stopped/.distpack/scratch/tokenizer-*.json"),
        (LeaseHolder, "lease.json"),
    ],
)
def test_struct_round_trips_to_identical_bytes(struct_type, pattern, tmp_path):
    paths = list(FIXTURES.glob(pattern))
    assert paths
    for path in paths:
        value = msgspec.json.decode(path.read_bytes(), type=struct_type)
        write_json(str(tmp_path / "encoded.json"), value)
        assert (tmp_path / "encoded.json").read_bytes() == path.read_bytes(), path


@pytest.mark.parametrize("name", JOBS)
def test_manifest_round_trips_to_identical_bytes(name):
    expected = (OUTPUTS / name / "manifest.json").read_bytes()
    assert msgspec.json.decode(expected, type=Manifest).to_json() == expected


@pytest.mark.parametrize("model", RUN_FINGERPRINTS)
def test_run_fingerprint_is_stable(model):
    assert compute_job_fingerprint(model) == RUN_FINGERPRINTS[model]


def test_row_shuffle_is_stable():
    assert [row[0] for row in list_sequences("train")] == FIRST_SEQUENCE_OF_EACH_ROW


def test_validation_split_is_stable():
    documents = {sequence[:2] for row in list_sequences("validation") for sequence in row}
    assert sorted(documents) == VALIDATION_DOCUMENTS


@pytest.mark.parametrize("style", MASKING_DIGESTS)
def test_masking_is_stable(style):
    assert compute_masking_digest(style) == MASKING_DIGESTS[style]


def test_loader_row_order_is_stable():
    assert [view.rows.tolist() for view in create_loader()] == LOADER_ROW_INDICES


def test_loader_state_dict_is_stable():
    loader = create_loader()
    batches = iter(loader)
    for _ in range(LOADER_STATE["step"]):
        next(batches)
    assert loader.state_dict() == LOADER_STATE


def test_loader_resumes_from_version_1_state_dict():
    loader = create_loader()
    loader.load_state_dict(LOADER_STATE)
    assert [view.rows.tolist() for view in loader] == LOADER_ROW_INDICES[LOADER_STATE["step"] :]
