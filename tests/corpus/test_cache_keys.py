import os
import shutil

import pytest
from support.inputs import list_corpus, write_tree
from support.jobs import read_model, reconstruct_documents, run_job
from support.texts import write_jsonl

from distpack import DistpackError, storage
from distpack.corpus import cache_keys, files, reader, signatures
from distpack.stages import count, encode
from distpack.stages.pack.stage import Packer

RUN = {"vocab_size": 300, "seq_len": 64}
TEXTS = ["alpha beta"] * 500 + ["gamma delta"] * 500 + ["alpha beta"] * 500


def rewrite_with_same_signature(path):
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"gamma", b"omega"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def read_result(output):
    return read_model(output), reconstruct_documents(output)


@pytest.fixture
def read_names(monkeypatch):
    """The name of the file of each file range that a count or encode task has read."""
    names = []

    def create_reader(input_split, *arguments):
        names.extend(file_range.file.name for file_range in input_split.file_ranges)
        return reader.InputSplitReader(input_split, *arguments)

    for module in (count, encode):
        monkeypatch.setattr(module, "InputSplitReader", create_reader)
    return names


def test_rewrite_with_same_size_and_time_is_not_served_from_cache_or_output(tmp_path):
    path, cache = write_jsonl(tmp_path / "a.jsonl", TEXTS), tmp_path / "cache"
    run_job("run", path, tmp_path / "old", cache=cache, **RUN)
    path.chmod(0o600)
    assert "Nothing to do" in run_job("run", path, tmp_path / "old", **RUN).summary
    rewrite_with_same_signature(path)
    with pytest.raises(DistpackError, match=r"a\.jsonl has been written since"):
        run_job("run", path, tmp_path / "old", **RUN)
    run_job("run", path, tmp_path / "cached", cache=cache, **RUN)
    run_job("run", path, tmp_path / "uncached", **RUN)
    expected = read_result(tmp_path / "uncached")
    assert read_result(tmp_path / "cached") == expected != read_result(tmp_path / "old")


def test_entry_under_a_signature_key_is_used_only_if_newer_than_the_file(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    (input_split,) = list_corpus(path).build_input_splits()
    commit = write_tree(tmp_path, {f"tokens-1/x/{input_split.key}.json": "{}"}) / "tokens-1/x"
    for offset_ns, is_used in ((10**9, True), (-(10**9), False)):
        time_ns = path.stat().st_ctime_ns + offset_ns
        os.utime(next(commit.iterdir()), ns=(time_ns, time_ns))
        (keyed_split,) = cache_keys.assign_token_cache_keys([input_split], False, str(tmp_path))
        assert (keyed_split.key == input_split.key) == is_used


@pytest.mark.parametrize("max_driver_hash_bytes", [0, 1 << 30])
def test_stopped_job_does_not_resume_on_rewritten_input(
    tmp_path, monkeypatch, max_driver_hash_bytes
):
    monkeypatch.setattr(cache_keys, "MAX_DRIVER_HASH_BYTES", max_driver_hash_bytes)
    path, write_shards = write_jsonl(tmp_path / "a.jsonl", TEXTS), Packer.write_shards

    def write_shards_and_rewrite(*arguments):
        output = write_shards(*arguments)
        rewrite_with_same_signature(path)
        return output

    with monkeypatch.context() as patch, pytest.raises(DistpackError, match="changed while"):
        patch.setattr(Packer, "write_shards", write_shards_and_rewrite)
        run_job("run", path, tmp_path / "resumed", **RUN)
    for name in ("resumed", "clean"):
        run_job("run", path, tmp_path / name, **RUN)
    assert read_result(tmp_path / "resumed") == read_result(tmp_path / "clean")


@pytest.mark.parametrize("command", ["train", "pack"])
def test_change_during_a_read_stops_the_job_before_the_commit(
    tmp_path, tokenizer, monkeypatch, command
):
    path, read_json = write_jsonl(tmp_path / "a.jsonl", TEXTS), reader._READERS["json"]
    data = path.read_bytes()

    def read_while_replaced(file_range, fields, **options):
        is_task = file_range.file.content_hash is not None
        if is_task:
            path.write_bytes(data[: len(data) // 2])
        yield from read_json(file_range, fields, **options)
        path.write_bytes(data)

    monkeypatch.setitem(reader._READERS, "json", read_while_replaced)
    settings = {"vocab_size": 300} if command == "train" else {"tokenizer": tokenizer, "seq_len": 9}
    with pytest.raises(DistpackError, match=r"a\.jsonl changed while the job was running"):
        run_job(
            command, path, tmp_path / "out", cache=tmp_path / "cache", skip_bad=True, **settings
        )
    assert not list(tmp_path.glob("cache/*-1/*/*.json"))


@pytest.mark.parametrize("max_driver_hash_bytes", [0, 1 << 30])
def test_copied_input_and_renamed_source_keep_the_cache(
    tmp_path, monkeypatch, read_names, max_driver_hash_bytes
):
    monkeypatch.setattr(cache_keys, "MAX_DRIVER_HASH_BYTES", max_driver_hash_bytes)
    monkeypatch.setattr(signatures, "HASH_SEGMENT_BYTES", 10_000)
    path, settings = write_jsonl(tmp_path / "a.jsonl", TEXTS), RUN | {"cache": tmp_path / "cache"}
    run_job("run", path, tmp_path / "first", **settings)
    assert read_names == ["a.jsonl"] * 2
    sources = [{"name": "renamed", "path": shutil.copyfile(path, tmp_path / "b.jsonl")}]
    run_job("run", None, tmp_path / "second", sources=sources, **settings)
    monkeypatch.setattr(signatures, "hash_segment", None)  # known versions are not hashed again
    run_job("run", path, tmp_path / "third", **settings)
    assert read_names == ["a.jsonl"] * 2
    assert read_result(tmp_path / "second") == read_result(tmp_path / "first")


def test_only_the_changed_file_is_counted_again(tmp_path, monkeypatch, read_names):
    monkeypatch.setattr(files, "INPUT_SPLIT_BYTES", 18_000)
    (tmp_path / "in").mkdir()
    for name in "abcd":  # identical files must each be counted
        write_jsonl(tmp_path / f"in/{name}.jsonl", TEXTS if name in "ab" else [name, *TEXTS])
    settings = {"inputs": tmp_path / "in", "vocab_size": 300}
    run_job("train", output=tmp_path / "old", cache=tmp_path / "cache", **settings)
    write_jsonl(tmp_path / "in/c.jsonl", ["zeta"] * 900 + TEXTS)
    read_names.clear()
    cached = run_job("train", output=tmp_path / "new", cache=tmp_path / "cache", **settings)
    assert set(read_names) == {"c.jsonl"}
    assert cached.manifest == run_job("train", output=tmp_path / "clean", **settings).manifest
    assert cached.manifest.training.sources[0].documents == 4 * len(TEXTS) + 901


@pytest.mark.parametrize("small_input_split_count", [100_000, 50])
def test_added_files_keep_most_input_splits(tmp_path, monkeypatch, small_input_split_count):
    monkeypatch.setattr(files, "_SMALL_INPUT_SPLIT_COUNT", small_input_split_count)
    monkeypatch.setattr(files, "_LARGE_INPUT_SPLIT_FACTOR", 2)

    def compute_keys():
        return {item.key for item in list_corpus(tmp_path).build_input_splits(70_000)}

    write_tree(tmp_path, {f"{index:04}.txt": "a" for index in range(1500)})
    old_keys = compute_keys()
    write_tree(tmp_path, {f"0100-{index}.txt": "a" for index in range(15)})
    assert len(old_keys & compute_keys()) > 0.9 * len(old_keys)


def test_object_rewritten_with_the_same_size_is_noticed_by_its_etag(tmp_path, bucket):
    data = write_jsonl(tmp_path / "a.jsonl", TEXTS).read_bytes()
    location, settings = (
        storage.join_location(bucket, "etag/a.jsonl"),
        RUN | {"cache": tmp_path / "cache"},
    )
    storage.write_bytes(location, data)
    (file,) = list_corpus(location).files
    run_job("run", location, tmp_path / "old", **settings)
    storage.write_bytes(location, data.replace(b"gamma", b"omega"))
    with pytest.raises(DistpackError, match="changed while"):
        signatures.check_unchanged(file)
    run_job("run", location, tmp_path / "new", **settings)
    assert "omega" in "".join(read_model(tmp_path / "new")["vocab"])
