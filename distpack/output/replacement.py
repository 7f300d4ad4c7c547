"""Replaces a finished output with one that was written to a pending directory.

The manifest in the pending directory is the commit. Before it exists, the old output is untouched.
Once it exists, `install_pending_output` can be repeated by any job until it has finished.
"""

import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import xxhash

from distpack import storage
from distpack.formats.manifest import Manifest
from distpack.output.fence import WriteFence

logger = logging.getLogger(__name__)

CARD_PATH = "README.md"
SHARD_DIRECTORIES = ("data/", "index/")
_REMOTE_MOVE_THREADS = 64


def list_output_file_sizes(directory: str) -> dict[str, int]:
    """Return the size of each file in `directory` and its `SHARD_DIRECTORIES`, by relative path."""
    sizes = storage.list_file_sizes(directory)
    for prefix in SHARD_DIRECTORIES:
        shard_sizes = storage.list_file_sizes(storage.join_location(directory, prefix.rstrip("/")))
        sizes |= {prefix + name: size for name, size in shard_sizes.items()}
    return sizes


def _get_card_checksum(manifest: Manifest) -> str | None:
    return next((file.checksum for file in manifest.files if file.path == CARD_PATH), None)


def preserve_edited_card(
    fence: WriteFence, pending_directory: str, old_manifest: Manifest, new_manifest: Manifest
) -> None:
    """Copy an edited card to the new output: as its card if the generated one is unchanged."""
    old_checksum = _get_card_checksum(old_manifest)
    card = storage.read_bytes_or_none(storage.join_location(fence.output_directory, CARD_PATH))
    if not old_checksum or not card or xxhash.xxh3_128_hexdigest(card) == old_checksum:
        return
    path = CARD_PATH
    if old_checksum != _get_card_checksum(new_manifest):
        path = f"README.edited-{xxhash.xxh32_hexdigest(card)}.md"
        logger.warning("The edited %s describes the replaced data. It is now %s.", CARD_PATH, path)
    fence.write_bytes(storage.join_location(pending_directory, path), card)


def _move_pending_files(fence: WriteFence, pending_directory: str, stale_paths: list[str]) -> None:
    def move_file(path: str) -> None:
        source = storage.join_location(pending_directory, path)
        fence.publish_file(source, storage.join_location(fence.output_directory, path))

    paths = list_output_file_sizes(pending_directory).keys()
    if "manifest.json" not in paths:
        return
    fence.delete_paths(
        storage.join_location(fence.output_directory, path)
        for path in ["manifest.json", *stale_paths]
    )
    thread_count = 1 if storage.is_local(pending_directory) else _REMOTE_MOVE_THREADS
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(move_file, sorted(paths - {"manifest.json"})))
    move_file("manifest.json")


def install_pending_output(
    fence: WriteFence, pending_directory: str, stale_paths: Iterable[str]
) -> None:
    """Delete `stale_paths`, and move the pending files. A first Ctrl-C takes effect afterwards."""
    stale_paths = sorted(stale_paths)
    try:
        _move_pending_files(fence, pending_directory, stale_paths)
    except KeyboardInterrupt:
        _move_pending_files(fence, pending_directory, stale_paths)
        raise
