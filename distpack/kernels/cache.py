"""The per-user directory for compiled kernels and Unicode tables.

Its name is a hash of every source file of the package, so an entry cannot become stale, and a copy
of the package that `ray job submit` uploads uses the same directory. Loading an entry executes it,
so the directory is used only if no other user can write to it or replace it.
"""

import atexit
import grp
import logging
import os
import pwd
import shutil
import stat
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

logger = logging.getLogger(__name__)

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def hash_source_files(package_directory: Path) -> str:
    digest = xxhash.xxh3_64()
    for path in sorted(package_directory.rglob("*.py")):
        digest.update(f"{path.relative_to(package_directory)}\0".encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _is_user_private_group(group_id: int) -> bool:
    """Return whether the group is the one that Debian and Fedora create for this user alone."""
    try:
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def _can_others_replace_entries(directory: Path) -> bool:
    status = directory.stat()
    if status.st_uid not in (0, os.geteuid()):
        return True
    if status.st_mode & stat.S_ISVTX:  # only an entry's owner may rename it, as in /tmp
        return False
    is_group_shared = status.st_mode & stat.S_IWGRP and not _is_user_private_group(status.st_gid)
    return bool(status.st_mode & stat.S_IWOTH or is_group_shared)


def _create_private_directory(directory: Path) -> None:
    """Create `directory` if needed. Raise OSError unless this user alone can write to it."""
    directory.parent.mkdir(0o700, parents=True, exist_ok=True)
    for parent in reversed(directory.parents):
        if _can_others_replace_entries(parent):
            raise PermissionError(f"another user can write to {parent}")
    directory.mkdir(0o700, exist_ok=True)
    status = directory.lstat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise PermissionError(f"another user has access to {directory}")
    tempfile.TemporaryFile(dir=directory).close()


@cache
def get_cache_directory() -> Path:
    """Return the cache directory, or a temporary one if that is unsafe or read-only."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    root = Path(os.environ.get("DISTPACK_KERNEL_CACHE") or Path(user_cache, "distpack")).resolve()
    source_hash = hash_source_files(_PACKAGE_DIRECTORY)
    try:
        _create_private_directory(root / source_hash)
    except OSError as error:
        logger.warning(
            "Compiled kernels are not cached, because %s cannot be used: %s. Set "
            "DISTPACK_KERNEL_CACHE to a directory that only you can write to.",
            root,
            error,
        )
        root = Path(tempfile.mkdtemp(prefix="distpack-kernels-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        (root / source_hash).mkdir(0o700)
    return root / source_hash


def has_compiled_kernels() -> bool:
    return any(get_cache_directory().glob("*.nbi"))


def load_or_build_arrays(
    key: str, build: Callable[[], dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Return a fresh copy of the result of `build`, which runs once per user for each `key`."""
    path = get_cache_directory() / f"{xxhash.xxh3_64_hexdigest(key.encode())}.npz"
    if not path.exists():
        from filelock import FileLock

        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                partial_path = path.with_suffix(".partial.npz")
                np.savez_compressed(partial_path, allow_pickle=False, **build())
                partial_path.replace(path)
    with np.load(path) as arrays:
        return dict(arrays)
