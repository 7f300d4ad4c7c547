"""A location is a string: an absolute path, or a URI with a percent-encoded path."""

import os
import re
from urllib.parse import quote, unquote

# This only finds the components; pyarrow interprets them. Unlike RFC 3986, it allows spaces and
# wildcards in the path, and `/` in a password, unless the password could be a port.
URI_PATTERN = re.compile(
    r"(?P<scheme>(?P<portless>s3|gs|gcs)|[a-z][a-z0-9+]*)://"
    r"(?:(?P<user>[^/@:]*(?::(?(portless)|(?!\d+/))[^@]*)?)@)?"
    r"(?P<path>.*?)(?P<query>\?\w+=.*)?",
    re.S,
)


def is_local(location: str) -> bool:
    return location.startswith("/") or not URI_PATTERN.fullmatch(location)


def normalize_location(location: str | os.PathLike[str]) -> str:
    text = os.fspath(location)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://").removeprefix("localhost"))
    if URI_PATTERN.fullmatch(text):
        return replace_path(text, get_path(text).rstrip("/"))
    return os.path.abspath(os.path.expanduser(text))


def redact_uri(location: str) -> str:
    """Return `location` without credentials or options. Print or save a location only this way."""
    uri = URI_PATTERN.fullmatch(location)
    if uri is None:
        return location
    has_container = uri["scheme"].startswith("abfs") and ":" not in (uri["user"] or ":")
    return f"{uri['scheme']}://{uri['user'] + '@' if has_container else ''}{uri['path']}"


def get_path(location: str) -> str:
    """Return a local path unchanged, or the host or bucket and the decoded path of a URI."""
    uri = URI_PATTERN.fullmatch(location)
    return unquote(uri["path"]) if uri else location


def replace_path(location: str, path: str) -> str:
    """Return the location whose `get_path` is `path`, on the file system of `location`."""
    uri = URI_PATTERN.fullmatch(location)
    if uri is None:
        return path
    encoded_path = re.sub(r"%|\?(?=\w+=)", lambda match: quote(match[0]), path)
    return location[: uri.start("path")] + encoded_path + (uri["query"] or "")


def join_location(location: str, *names: str) -> str:
    return replace_path(location, "/".join([get_path(location).rstrip("/"), *names]))


def get_parent(location: str) -> str:
    return replace_path(location, os.path.dirname(get_path(location)))
