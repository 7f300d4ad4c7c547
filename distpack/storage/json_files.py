"""JSON files of job state, and fingerprints.

A checksummed file is an object whose last member, `xxh3`, is the hash of the bytes before it.
"""

import msgspec
import xxhash
from msgspec import Struct

from distpack.storage.files import read_bytes_or_none, write_bytes

_CHECKSUM_MEMBER = b',"xxh3":"'


def compute_fingerprint(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(values, order="deterministic"))


def _append_checksum(members: bytes) -> bytes:
    return members + _CHECKSUM_MEMBER + xxhash.xxh3_128_hexdigest(members).encode() + b'"}'


def encode_checksummed_json(value: Struct) -> bytes:
    return _append_checksum(msgspec.json.encode(value).removesuffix(b"}"))


def write_checksummed_json(location: str, value: Struct) -> None:
    write_bytes(location, encode_checksummed_json(value))


def write_json(location: str, value: object) -> None:
    write_bytes(location, msgspec.json.encode(value))


def read_json_or_none[T](location: str, struct_type: type[T]) -> T | None:
    """Return the decoded file, or None if it is missing, corrupt or not a `struct_type`."""
    data = read_bytes_or_none(location) or b""
    members, has_checksum, _ = data.rpartition(_CHECKSUM_MEMBER)
    if has_checksum and _append_checksum(members) != data:
        return None
    try:
        return msgspec.json.decode(data, type=struct_type)
    except ValueError:
        return None
