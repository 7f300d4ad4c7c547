import os
from contextlib import ExitStack
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings
from support.texts import generate_documents, write_jsonl

from benchmarks.servers import Cluster, start_s3_server, use_loopback_environment

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    stack = ExitStack()
    stack.enter_context(use_loopback_environment())
    # Beside the other pytest process, Ray's workers would starve at their default priority, and
    # torch's threads would wait for each other.
    stack.enter_context(patch.dict(os.environ, RAY_worker_niceness="0", OMP_NUM_THREADS="1"))
    config.add_cleanup(stack.close)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each module's fixtures in one process, and all tests of the shared cluster too."""
    cluster_paths = {item.path for item in items if "cluster" in item.fixturenames}
    for item in items:
        group_name = "cluster" if item.path in cluster_paths else item.module.__name__
        item.add_marker(pytest.mark.xdist_group(group_name))


@pytest.fixture(scope="session")
def texts():
    return generate_documents(600, seed=1)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, texts):
    directory = tmp_path_factory.mktemp("corpus")
    for index in range(3):
        write_jsonl(directory / f"{index}.jsonl", texts[200 * index : 200 * (index + 1)])
    return directory


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory, corpus):
    """The directory of a small byte-level BPE."""
    from support.jobs import run_job

    directory = tmp_path_factory.mktemp("tokenizer")
    run_job("train", corpus, directory, vocab_size=600)
    return directory


@pytest.fixture(scope="session")
def cluster():
    """A head without CPUs, and two nodes."""
    with Cluster(0, 2, 3, dashboard=True) as running_cluster:
        yield running_cluster


@pytest.fixture(scope="session")
def bucket():
    with start_s3_server() as uri:
        yield uri
