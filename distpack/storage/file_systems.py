"""Connects to the file system of a location, converts its errors, and retries transient ones."""

import errno
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import fs

from distpack.errors import StorageError, TransientStorageError
from distpack.storage.locations import (
    URI_PATTERN,
    get_path,
    redact_uri,
)

logger = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS = (0.1, 0.5, 1, 2, 4, 8)
S3_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
_S3_REQUEST_ATTEMPTS = 3  # by the SDK, which alone can repeat one part of an upload

_TRANSIENT_ERRNO_NAMES = (
    "EIO ESTALE EAGAIN ETIMEDOUT ECONNRESET ECONNREFUSED ECONNABORTED EHOSTUNREACH ENETUNREACH"
)
_TRANSIENT_ERRNOS = {getattr(errno, name) for name in _TRANSIENT_ERRNO_NAMES.split()}
# pyarrow reports the errors of object stores only as text.
_TRANSIENT_MESSAGE_PATTERN = re.compile(
    r"NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT"
    r"|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ServerBusy|OperationTimedOut|HTTP status (5\d\d|429)"
)


@cache
def _connect_file_system(root_uri: str, query: str, *_: str | None) -> tuple[fs.FileSystem, str]:
    """Return the file system of `root_uri`, and its prefix for the paths under that URI."""
    try:
        file_system, path = fs.FileSystem.from_uri(f"{root_uri}/name{query}")
    except pa.ArrowException, ValueError:  # their messages would include the credentials
        raise OSError("its scheme or one of its options is unknown") from None
    if file_system.type_name == "s3":  # a URI cannot set timeouts, and the default is 3 seconds
        options = file_system.__reduce__()[1][0] | {"request_timeout": 120, "connect_timeout": 20}
        retry_strategy = fs.AwsStandardS3RetryStrategy(max_attempts=_S3_REQUEST_ATTEMPTS)
        file_system = fs.S3FileSystem(**options, retry_strategy=retry_strategy)
    return file_system, path.removesuffix("name")


def resolve_location(location: str) -> tuple[fs.FileSystem, str]:
    uri = URI_PATTERN.fullmatch(location)
    if uri is None:
        return fs.LocalFileSystem(), location
    if uri["scheme"] == "hf":
        from distpack.storage.hub import connect_to_hub

        return connect_to_hub(), get_path(location)
    host, _, path = get_path(location).partition("/")
    user = quote(unquote(uri["user"]), ":") + "@" if uri["user"] else ""
    endpoints = map(os.environ.get, S3_ENDPOINT_VARIABLES)  # part of the cache key
    file_system, prefix = _connect_file_system(
        f"{uri['scheme']}://{user}{host}", uri["query"] or "", *endpoints
    )
    return file_system, (prefix + path).rstrip("/") or prefix


@contextmanager
def convert_os_errors(location: str, action: str) -> Iterator[None]:
    """Raise a `StorageError` for an `OSError`. `action` is the verb for the message."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(
                f"The disk is full, writing {redact_uri(location)}. Finished work is kept: free "
                "some space and run the same command again."
            ) from None
        cause = os.strerror(error.errno) if error.errno else str(error)
        message = f"Cannot {action} {redact_uri(location)}: {cause}."
        if error.errno in _TRANSIENT_ERRNOS or _TRANSIENT_MESSAGE_PATTERN.search(cause):
            raise TransientStorageError(message) from None
        raise StorageError(f"{message} Check the path and its permissions.") from None


@contextmanager
def access_location(location: str, action: str) -> Iterator[tuple[fs.FileSystem, str]]:
    with convert_os_errors(location, action):
        yield resolve_location(location)


def retry_transient_errors[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Retry an idempotent function. The final error is not transient, so retries do not nest."""

    @wraps(function)
    def call_with_retries(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        delays = iter(RETRY_DELAYS_SECONDS)
        while True:
            try:
                return function(*args, **kwargs)
            except TransientStorageError as error:
                if (delay := next(delays, None)) is None:
                    raise StorageError(
                        f"{error} It failed {len(RETRY_DELAYS_SECONDS) + 1} times. When the "
                        "storage is available, run the same command again."
                    ) from None
                logger.warning("%s Retrying in %g s.", error, delay)
                time.sleep(delay)

    return call_with_retries
