"""Loads tokenizers from a mock of the Hugging Face Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.utils import _http

from distpack import DistpackError
from distpack.tokenizer.files import load_tokenizer

REPO_ID, OLD_COMMIT, NEW_COMMIT = "mock/model", "a" * 40, "b" * 40


class MockHubHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_body(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if hub.failing_path in path:
            return self.send_body(503)
        action, revision, *file_path = (path.split(REPO_ID)[1] or "/revision/main").split("/")[1:]
        commit = hub.commits_by_name.get(revision, revision)
        if commit not in hub.files_by_commit:
            return self.send_body(404, X_Error_Code="RevisionNotFound")
        files = hub.files_by_commit[commit]
        if action == "revision":
            hub.commits_by_name["main"] = hub.next_main_commit
            return self.send_body(200, json.dumps({"id": REPO_ID, "sha": commit}).encode())
        if action == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": "0" * 40}
                for name, data in files.items()
            ]
            return self.send_body(200, json.dumps(entries).encode())
        data = files["/".join(file_path)]
        return self.send_body(200, data, X_Repo_Commit=commit, ETag=hashlib.sha1(data).hexdigest())

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch, tokenizer):
    server = HTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.failing_path = "no path"
    server.commits_by_name = {"main": NEW_COMMIT, "v1": OLD_COMMIT}
    server.next_main_commit = NEW_COMMIT
    common_files = {"tokenizer.json": (tokenizer / "tokenizer.json").read_bytes()}
    server.files_by_commit = {
        OLD_COMMIT: {**common_files, "chat_template.jinja": b"old"},
        NEW_COMMIT: {**common_files, "additional_chat_templates/rag.jinja": b"new"},
    }
    endpoint = f"http://127.0.0.1:{server.server_port}"
    url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # the client's retry delay
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("suffix", "expected_commit", "expected_template"),
    [
        ("", NEW_COMMIT, [{"name": "rag", "template": "new"}]),
        ("@v1", OLD_COMMIT, "old"),
        (f"@{OLD_COMMIT}", OLD_COMMIT, "old"),
    ],
)
def test_revision_is_resolved_and_recorded(hub, suffix, expected_commit, expected_template):
    files = load_tokenizer(REPO_ID + suffix)
    saved_config = json.loads(files.serialize_files()["tokenizer_config.json"])
    assert saved_config["hub_revision"] == f"{REPO_ID}@{expected_commit}"
    assert saved_config["chat_template"] == expected_template


def test_files_come_from_one_commit_if_the_branch_moves(hub):
    hub.commits_by_name["main"] = OLD_COMMIT
    assert load_tokenizer(REPO_ID).config["chat_template"] == "old"
    assert hub.commits_by_name["main"] == NEW_COMMIT


def test_unknown_revision_is_an_error(hub):
    with pytest.raises(DistpackError, match="mock/model@v9.*Revision Not Found"):
        load_tokenizer(f"{REPO_ID}@v9")


@pytest.mark.parametrize("failing_path", ["/", "/tree/", "rag.jinja"])
@pytest.mark.parametrize("is_partly_cached", [False, True])
def test_outage_is_an_error_rather_than_an_absent_file(hub, failing_path, is_partly_cached):
    if is_partly_cached:
        hf_hub_download(REPO_ID, "tokenizer.json")
    hub.failing_path = failing_path
    with pytest.raises(DistpackError, match="Hugging Face Hub failed"):
        load_tokenizer(REPO_ID)


def test_complete_cache_is_used_during_an_outage(hub):
    expected = load_tokenizer(REPO_ID)
    hub.failing_path = "/"
    assert load_tokenizer(REPO_ID) == expected
