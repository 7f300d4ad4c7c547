"""Reads `hf://` inputs from a mock of the Hub's HTTP API on loopback."""

import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pytest
from huggingface_hub import HfFileSystem, constants
from pyarrow import parquet
from support.jobs import load_backend_tokenizer, reconstruct_documents, run_job

from benchmarks.formats import encode_json_lines
from benchmarks.fuzz import read_texts
from distpack import DistpackError


def encode_parquet(texts):
    file = io.BytesIO()
    parquet.write_table(pa.table({"text": texts}), file)
    return file.getvalue()


COMMITS = {
    "a" * 40: {"data/train.jsonl": encode_json_lines(["old"] * 9)},
    "b" * 40: {
        "README.md": b"A card.",
        "data/test-00000-of-00001.parquet": encode_parquet(["held out"]),
        "data/train-00000-of-00001.parquet": encode_parquet(["high", "water"]),
    },
}
BRANCHES = {"v1": "a" * 40, "main": "b" * 40}
REQUEST_PATTERN = re.compile(
    r"(?:/api)?/datasets/port/tides(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
)


def list_tree(files, directory, is_recursive):
    entries = {}
    for path, data in files.items():
        blob_id = hashlib.sha1(data).hexdigest()
        entries[path] = {"type": "file", "path": path, "size": len(data), "oid": blob_id}
        if parent := path.rpartition("/")[0]:
            entries[parent] = {"type": "directory", "path": parent, "oid": "0"}
    return [
        entry
        for path, entry in entries.items()
        if path.rpartition("/")[0] == directory or (is_recursive and not directory)
    ]


class HubHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_body(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        url = urlsplit(self.path)
        if not (match := REQUEST_PATTERN.fullmatch(unquote(url.path))):
            return self.send_body(404, b"", **{"X-Error-Code": "RepoNotFound"})
        action, revision, path = match.groups()
        commit = BRANCHES.get(revision or "main", revision)
        if commit not in COMMITS:
            return self.send_body(404, b"", **{"X-Error-Code": "RevisionNotFound"})
        if action == "resolve":
            start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
            return self.send_body(206, COMMITS[commit][path][start : end + 1])
        value = {"id": "port/tides", "sha": commit}
        if action == "tree":
            value = list_tree(COMMITS[commit], path, "recursive=true" in url.query.lower())
        return self.send_body(200, json.dumps(value).encode())


@pytest.fixture(autouse=True)
def start_mock_hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield
        server.shutdown()
    HfFileSystem.clear_instance_cache()


def test_train_split_of_a_hub_data_set_is_packed(tmp_path, tokenizer):
    settings = {"tokenizer": tokenizer, "seq_len": 16, "cache": tmp_path / "cache"}
    result = run_job("pack", "hf://datasets/port/tides", tmp_path / "out", **settings)
    documents = list(reconstruct_documents(tmp_path / "out").values())
    assert load_backend_tokenizer(tokenizer).decode_batch(documents) == ["high", "water"]
    assert "data/test-00000-of-00001.parquet" in result.summary
    assert BRANCHES["main"] in (tmp_path / "out/run.json").read_text()


def test_revisions_files_and_globs():
    assert read_texts("hf://datasets/port/tides@v1/data/train.jsonl", 40) == ["old"] * 9
    assert read_texts("hf://datasets/port/tides/data/test-*") == ["held out"]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("port/tides", "pass hf://datasets/port/tides"),
        ("hf://port/tides", "Write it as hf://datasets/OWNER/NAME"),
        ("hf://datasets/port/other", "no such data set"),
        ("hf://datasets/port/tides@v9", "no such revision"),
        ("hf://datasets/port/tides/a.jsonl", "There is no file"),
    ],
)
def test_errors_name_the_cause(location, message):
    with pytest.raises(DistpackError, match=message):
        read_texts(location)
