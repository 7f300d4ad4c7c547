"""Whole jobs on real Ray clusters and a real S3 server."""

import json
import os
import random
import signal
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import jsonschema
import psutil
import pytest
import yaml
from support.jobs import ROOT, read_rows, run_job

import distpack
from benchmarks.fault_drivers import SMALL_UNITS_COMMAND
from benchmarks.faults import FaultyJob, read_deterministic_files
from benchmarks.servers import DISTPACK_COMMAND
from distpack import storage

SETTINGS = {"vocab_size": 2000, "seq_len": 128, "shard_tokens": 10_000, "validation": 0.1}
FLAGS = [part for k, v in SETTINGS.items() for part in ("--" + k.replace("_", "-"), str(v))]


@pytest.fixture(scope="module")
def reference_job(tmp_path_factory, corpus):
    """A job file with three sources, and the files that it writes on the local runner."""
    directory = tmp_path_factory.mktemp("reference_job")
    sources = [{"name": f"s{n}", "path": str(corpus / f"{n}.jsonl")} for n in range(3)]
    (directory / "job.yaml").write_text(yaml.safe_dump({"sources": sources, **SETTINGS}))
    run_job("run", None, directory / "out", config=directory / "job.yaml")
    return directory / "job.yaml", read_deterministic_files(directory / "out")


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_output_is_invariant_to_the_worker_count(cluster, reference_job, tmp_path, workers):
    cluster.run(
        "run",
        "--config",
        reference_job[0],
        "-o",
        tmp_path,
        "--workers",
        workers,
        program=SMALL_UNITS_COMMAND,
    )
    assert read_deterministic_files(tmp_path) == reference_job[1]
    assert json.loads((tmp_path / "run.json").read_text())["workers"] == workers


def test_ray_job_submit_with_everything_on_s3(cluster, bucket, corpus, tmp_path):
    for path in corpus.iterdir():
        storage.write_bytes(bucket.format(f"in/{path.name}"), path.read_bytes())
    out, ray = bucket.format("out"), Path(sys.executable).with_name("ray")
    # An entry command is shown in Ray's own log, so the credentials go in a job file.
    locations = {"inputs": bucket.format("in"), "output": out, "scratch": bucket.format("scratch")}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(locations))
    command = [ray, "job", "submit", "--working-dir", ROOT / "jobs", "--"]
    command += [sys.executable, "main.py", "run", "--config", tmp_path / "job.yaml", *FLAGS]
    environment = os.environ | {"RAY_ADDRESS": cluster.dashboard}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "Ledger: 600 records" in result.stdout, result.stdout
    run_job("run", corpus, tmp_path / "local", **SETTINGS)
    stored = {
        storage.get_path(e.location)[11:]: storage.read_bytes(e.location)
        for e in storage.list_files(out)
    }
    secret = bucket.split(":")[2].partition("@")[0]
    assert secret not in result.stdout and all(secret.encode() not in v for v in stored.values())
    del stored["run.json"], stored["report.html"]
    assert stored == read_deterministic_files(tmp_path / "local") and not storage.list_files(
        bucket.format("scratch")
    )
    assert distpack.verify(out) == [] and "Row 1" in cluster.run("inspect", out)
    view = distpack.Loader(out, 1, shuffle=False)[0]
    assert view.token_ids[view.kinds > 0].tolist() == read_rows(tmp_path / "local")[0]["input_ids"]


@pytest.mark.parametrize(
    "faults",
    [
        {"count": "worker", "train": "worker", "encode": "worker", "pack": "worker"},
        {"train": "node", "encode": "driver", "pack": "node"},
    ],
)
def test_output_is_invariant_to_killed_workers_nodes_and_drivers(
    cluster, reference_job, tmp_path, faults
):
    job = FaultyJob(cluster, ["run", "--config", reference_job[0]], tmp_path, random.Random(0))
    job.run_with_faults(faults)
    assert len(job.injected_faults) >= 2
    assert read_deterministic_files(tmp_path) == reference_job[1]


def test_workers_of_a_suspended_driver_cannot_change_the_output(
    cluster, corpus, tokenizer, tmp_path
):
    arguments = ["pack", corpus, "--tokenizer", tokenizer, "--seq-len", 128, "--shard-tokens", 9000]
    job = FaultyJob(cluster, arguments, tmp_path, random.Random(0))
    job.run_with_faults({"scatter": "suspension"})
    assert job.error_count == 1 and distpack.verify(tmp_path) == []
    assert json.loads((tmp_path / "manifest.json").read_text())["settings"]["seed"] == 1
    assert not (tmp_path / ".distpack").exists()


def test_workers_receive_the_s3_endpoint_and_rebuild_a_corrupt_cache(
    cluster, bucket, corpus, tokenizer, tmp_path, monkeypatch
):
    settings = {"tokenizer": tokenizer, "seq_len": 128}
    run_job("pack", corpus, tmp_path / "local", **settings, cache=bucket.format("cache"))
    entries = storage.list_files(bucket.format("cache"))
    chunk = next(entry.location for entry in entries if ".tokens" in entry.location)
    storage.write_bytes(chunk, b"\xff\xff" + storage.read_bytes(chunk)[2:])
    # The cluster has already started, so its nodes do not inherit these variables.
    uri = urlsplit(bucket)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{parse_qs(uri.query)['endpoint_override'][0]}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", uri.username)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", uri.password)
    arguments = ["pack", corpus, "-o", tmp_path / "ray", "--tokenizer", tokenizer, "--seq-len", 128]
    driver = cluster.start(*arguments, "--cache", "s3://bucket/cache?region=us-east-1")
    assert "Rebuilding it" in driver.communicate()[1]
    assert read_deterministic_files(tmp_path / "ray") == read_deterministic_files(
        tmp_path / "local"
    )


@pytest.mark.parametrize(
    "program",
    [
        DISTPACK_COMMAND,
        # Ray reads the variable when it is imported, here before distpack can set it.
        [
            sys.executable,
            "-c",
            "import os, sys; del os.environ['RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER']; "
            "import ray; from distpack.cli import main; sys.exit(main())",
        ],
    ],
    ids=["cli", "ray-already-imported"],
)
def test_local_ray_is_private_and_an_interrupted_job_resumes_on_threads(
    reference_job, tmp_path, program
):
    arguments = ["run", "--config", reference_job[0], "-o", tmp_path, "--runner", "ray"]
    with subprocess.Popen([*program, *arguments], stderr=subprocess.PIPE, text=True) as driver:
        next(line for line in driver.stderr if line.startswith("encode"))
        descendants = psutil.Process(driver.pid).children(recursive=True)
        (gcs,) = (process for process in descendants if process.name() == "gcs_server")
        assert gcs.environ()["RAY_AUTH_MODE"] == "token"
        pids = {driver.pid, *(process.pid for process in descendants)}
        listening = [c for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"]
        driver.send_signal(signal.SIGTERM if program is DISTPACK_COMMAND else signal.SIGINT)
        errors = driver.stderr.read()
    addresses = {ip_address(c.laddr.ip.removeprefix("::ffff:")) for c in listening}
    assert addresses and all(address.is_loopback for address in addresses), addresses
    assert driver.returncode == 130 and "same command" in errors and "Traceback" not in errors
    assert "SIGTERM" not in errors
    run_job("run", None, tmp_path, config=reference_job[0])
    assert read_deterministic_files(tmp_path) == reference_job[1]


def test_invalid_record_on_a_worker_is_reported_without_a_traceback(cluster, tmp_path, tokenizer):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": \n')
    driver = cluster.start(
        "pack",
        tmp_path / "a.jsonl",
        "-o",
        tmp_path / "out",
        "--tokenizer",
        tokenizer,
        "--seq-len",
        8,
    )
    errors = driver.communicate()[1]
    assert "a.jsonl, line 2: not valid JSON" in errors and "Traceback" not in errors


# The driver truncates its input after listing it, so only the workers can notice.
TRUNCATING_PROGRAM = """
import os, sys
from distpack import cli
from distpack.driver import job
encode_input_splits = job.encode_input_splits

def truncate_and_encode(*arguments, **options):
    os.truncate(sys.argv[2], len(open(sys.argv[2], "rb").readline()))
    return encode_input_splits(*arguments, **options)

job.encode_input_splits = truncate_and_encode
sys.exit(cli.main())
"""


def test_worker_commits_nothing_for_an_input_that_changed(cluster, corpus, tokenizer, tmp_path):
    path = (corpus / "0.jsonl").copy(tmp_path / "a.jsonl")
    arguments = ["pack", path, "-o", tmp_path / "out", "--tokenizer", tokenizer, "--seq-len", 64]
    program = [sys.executable, "-c", TRUNCATING_PROGRAM]
    driver = cluster.start(*arguments, "--cache", tmp_path / "cache", program=program)
    errors = driver.communicate()[1]
    assert "a.jsonl changed while the job was running" in errors and "Traceback" not in errors
    assert not list(tmp_path.glob("cache/tokens-1/*/*.json"))


# The driver sees no worker node at first, as on a cluster that scales from zero.
SCALING_PROGRAM = """
import sys
from distpack import cli
from distpack.runtime import ray_runner
ray_runner._list_other_cpu_nodes = list
ray_runner.request_resources = lambda num_cpus: print("requested", num_cpus, file=sys.stderr)
sys.exit(cli.main())
"""


def test_stage_requests_its_cpus_and_nodes_that_join_later_are_checked(cluster, corpus, tmp_path):
    sources = [{"name": f"s{index}", "path": f"/proc/self/cwd/{index}.jsonl"} for index in range(3)]
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"sources": sources, "vocab_size": 300}))
    arguments = ["train", "--config", tmp_path / "job.yaml", "-o", tmp_path / "out"]
    program = [sys.executable, "-c", SCALING_PROGRAM]
    errors = cluster.start(*arguments, program=program, cwd=corpus).communicate()[1]
    assert "cannot see /proc/self/cwd/0.jsonl" in errors
    assert 0 < errors.index("requested 3") < errors.rindex("requested 0")


def test_a_path_that_other_nodes_cannot_see_is_refused(cluster, corpus, tmp_path):
    # Each process has its own /proc/self, so only the driver finds its working directory there.
    driver = cluster.start(
        "train", "/proc/self/cwd/0.jsonl", "-o", tmp_path, "--vocab-size", 300, cwd=corpus
    )
    assert "cannot see /proc/self/cwd/0.jsonl" in driver.communicate()[1]


def test_cluster_yaml_matches_rays_schema():
    import ray

    schema = json.loads(
        Path(ray.__file__).with_name("autoscaler").joinpath("ray-schema.json").read_text()
    )
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    jsonschema.validate(config, schema)
    assert all(node["node_config"]["ImageId"] for node in config["available_node_types"].values())
    assert any(" ray==" in command for command in config["setup_commands"])
