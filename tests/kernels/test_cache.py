import os
import subprocess
import sys

import numba
import pytest
from filelock import FileLock

from distpack.kernels import cache
from distpack.kernels.jit import kernel, on_compilation


@pytest.fixture
def get_cache_directory(monkeypatch):
    """Resolve the cache directory for a given root, without the process-wide memoization."""

    def resolve(root):
        monkeypatch.setenv("DISTPACK_KERNEL_CACHE", str(root))
        return cache.get_cache_directory.__wrapped__()

    return resolve


def test_source_hash_covers_every_module_but_not_the_install_path(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name / "subpackage").mkdir(parents=True)
        (tmp_path / name / "subpackage/constants.py").write_text("PADDING = 64")
    assert cache.hash_source_files(tmp_path / "a") == cache.hash_source_files(tmp_path / "b")
    (tmp_path / "b/subpackage/constants.py").write_text("PADDING = 32")
    assert cache.hash_source_files(tmp_path / "a") != cache.hash_source_files(tmp_path / "b")
    assert (cache._PACKAGE_DIRECTORY / "cli.py").exists()


@pytest.mark.parametrize("root_mode", [0o700, 0o755, 0o1777])
def test_cache_directory_is_private_and_reused(tmp_path, get_cache_directory, root_mode):
    tmp_path.chmod(root_mode)
    directory = get_cache_directory(tmp_path)
    assert directory.parent == tmp_path and directory.stat().st_mode & 0o777 == 0o700
    assert get_cache_directory(tmp_path) == directory


@pytest.mark.parametrize("depth", range(3))
def test_directory_that_others_can_write_is_not_used(tmp_path, get_cache_directory, depth, caplog):
    directory = get_cache_directory(tmp_path / "shared/root")
    [directory, *directory.parents][depth].chmod(0o777)
    assert not get_cache_directory(tmp_path / "shared/root").is_relative_to(tmp_path)
    assert "another user" in caplog.text


def test_directory_of_another_user_is_not_used(tmp_path, get_cache_directory, monkeypatch):
    get_cache_directory(tmp_path)
    other_user_id = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user_id)
    assert not get_cache_directory(tmp_path).is_relative_to(tmp_path)


def raise_keyboard_interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("expected_error", [numba.TypingError, KeyboardInterrupt])
def test_compiler_lock_is_released_when_compilation_fails(expected_error):
    @kernel
    def call_unsupported_function():
        return os.getpid()

    if expected_error is KeyboardInterrupt:
        call_unsupported_function._compiler.compile = raise_keyboard_interrupt
    compilations = []
    with on_compilation(lambda: compilations.append(True)), pytest.raises(expected_error):
        call_unsupported_function()
    assert compilations
    FileLock(cache.get_cache_directory() / "compiler.lock", timeout=60).acquire()


def test_first_job_announces_compilation_and_compiles_only_its_kernels(tmp_path, tokenizer):
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [1, 2, 3]}')
    command = [sys.executable, "-m", "distpack", "pack", tmp_path / "ids.jsonl", "--overwrite"]
    command += ["-o", tmp_path / "out", "--tokenizer", tokenizer, "--seq-len", "8"]
    environment = os.environ | {"DISTPACK_KERNEL_CACHE": str(tmp_path / "kernels")}
    logs = [
        subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
        for _ in range(2)
    ]
    assert [log.count("Compiling") for log in logs] == [1, 0]
    modules = {path.name.partition(".")[0] for path in tmp_path.glob("kernels/*/*.nbi")}
    assert "plan" in modules and not {"bpe", "splitter", "lattice"} & modules
