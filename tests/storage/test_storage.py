"""Locations, versions and retries. Every endpoint is on loopback, or is never contacted."""

import errno
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pytest
from pyarrow import fs, parquet

from distpack import DistpackError, storage
from distpack.errors import StorageError
from distpack.storage import file_systems


@pytest.fixture(autouse=True)
def skip_retry_delays(monkeypatch):
    monkeypatch.setattr(file_systems, "RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setattr(file_systems, "_S3_REQUEST_ATTEMPTS", 1)


@pytest.mark.parametrize(
    "uri",
    [
        "abfs://container@account.dfs.core.windows.net/a%20b/c?credential_kind=anonymous",
        "abfss://account.blob.core.windows.net/container/c?credential_kind=anonymous",
        "gs://anonymous@bucket/100%25/c?endpoint_override=127.0.0.1:9&scheme=http",
        "s3://key:a%2Fb@bucket/%C3%A9%3Fa=b?endpoint_override=127.0.0.1:9&region=us-east-1",
        "file:///data/a%20b",
    ],
)
def test_uri_resolves_to_the_same_path_as_in_pyarrow(uri):
    expected_file_system, expected_path = fs.FileSystem.from_uri(uri)
    location = storage.join_location(storage.normalize_location(uri), "50%41")
    file_system, path = file_systems.resolve_location(location)
    assert file_system.type_name == expected_file_system.type_name
    assert path == f"{expected_path}/50%41"


def test_hdfs_port_stays_in_the_authority(monkeypatch):
    # Constructing a real `HadoopFileSystem` would connect to the name node.
    root_uris = []

    def connect_to_mock(root_uri, *_):
        root_uris.append(root_uri)
        return None, "/"

    monkeypatch.setattr(file_systems, "_connect_file_system", connect_to_mock)
    assert file_systems.resolve_location("hdfs://node:8020/a@b/c")[1] == "/a@b/c"
    assert root_uris == ["hdfs://node:8020"]


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("s3://key:7/secret@bucket/a?region=secret", "s3://bucket/a"),
        ("abfs://container@account.net/a?sig=secret", "abfs://container@account.net/a"),
        ("abfs://account:secret@host/container", "abfs://host/container"),
    ],
)
def test_secrets_are_redacted_from_locations_and_errors(uri, expected):
    assert storage.redact_uri(uri) == expected
    assert str(DistpackError(f"Invalid cache=[{uri!r}].")) == f"Invalid cache=[{expected!r}]."


def test_listed_object_names_round_trip(bucket):
    names = ["a b", "a%20b", "a?x=1", "é"]
    for name in names:
        storage.write_bytes(storage.join_location(bucket.format("names"), name), name.encode())
    entries = storage.list_files(bucket.format("names"))
    assert [storage.read_bytes(entry.location).decode() for entry in entries] == names
    assert storage.read_bytes(bucket.format("names/a%20b")) == b"a b"


def test_version_changes_when_size_and_modification_time_do_not(tmp_path, bucket):
    path, entries, etags = tmp_path / "file", [], []
    for data in (b"one", b"two"):
        (tmp_path / "new").write_bytes(data)
        os.utime((tmp_path / "new").replace(path), (0, 0))
        entries += storage.list_files(str(tmp_path))
        storage.write_bytes(bucket.format("versioned"), data)
        etags.append(storage.stat_file(bucket.format("versioned")).version)
    assert entries[0][:3] == entries[1][:3] and entries[0].version != entries[1].version
    assert storage.stat_file(str(path)) == entries[1]
    assert etags[0] != etags[1]


@pytest.fixture
def flaky_object():
    """Yield the URI of a Parquet object, and a list of statuses for the next GET requests."""
    buffer, statuses = pa.BufferOutputStream(), []
    parquet.write_table(pa.table({"text": ["a"]}), buffer)
    data = buffer.getvalue().to_pybytes()

    class Handler(BaseHTTPRequestHandler):
        def respond(self, status, size):
            self.send_response(status)
            self.send_header("Content-Length", str(size))
            self.end_headers()

        def do_HEAD(self):
            self.respond(200, len(data))

        def do_GET(self):
            if statuses:
                return self.respond(statuses.pop(), 0)
            start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.respond(206, end + 1 - start)
            return self.wfile.write(data[start : end + 1])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        options = f"endpoint_override=127.0.0.1:{server.server_port}&scheme=http&region=us-east-1"
        yield f"s3://key:secret@bucket/a.parquet?{options}", statuses
        server.shutdown()


def test_transient_read_error_is_retried_and_never_reaches_a_parser(flaky_object):
    location, statuses = flaky_object
    statuses += [503, 500]
    with storage.open_input(location) as file:
        assert parquet.ParquetFile(file).read().to_pylist() == [{"text": "a"}]
    statuses += [503] * 3
    with storage.open_input(location) as file, pytest.raises(StorageError, match="failed 3 times"):
        parquet.ParquetFile(file)
    statuses += [403] * 2
    with pytest.raises(StorageError, match="permissions"):
        storage.read_bytes(location)
    assert statuses == [403]


def test_transient_write_error_is_retried(tmp_path, monkeypatch):
    write, errors = storage.OutputStream.write, [OSError(errno.ESTALE, "")]

    def fail_once(self, data):
        if errors:
            raise errors.pop()
        return write(self, data)

    monkeypatch.setattr(storage.OutputStream, "write", fail_once)
    storage.write_bytes(str(tmp_path / "file"), b"data")
    assert (tmp_path / "file").read_bytes() == b"data"


@pytest.mark.parametrize(
    "arguments", [["--seq-len", "URI"], ["--format", "URI"], ["--config", "YAML"]]
)
def test_command_line_errors_print_no_secret(arguments, tmp_path):
    uri = f"s3://key:{'SECRET' * 20}@bucket/data?region=us-east-1"
    (tmp_path / "job.yaml").write_text(f"output: {uri}: [")
    values = {"URI": uri, "YAML": str(tmp_path / "job.yaml")}
    command = [sys.executable, "-m", "distpack", "pack", "in", "-o", str(tmp_path / "out")]
    command += [values.get(argument, argument) for argument in arguments]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert ("s3://bucket/data" in errors or "line 1" in errors) and "SECRET" not in errors
