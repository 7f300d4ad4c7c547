"""Errors that a user can act on. Any other exception is a bug and keeps its traceback."""

import re

_URI_PASSWORD_PATTERN = re.compile(r"(?<=://)[^\s/@:]*:[^\s@]*@")
_URI_OPTIONS_PATTERN = re.compile(
    r"(\b(?!https?:)[a-z][a-z0-9+]{0,15}://\S{0,1024}?)\?\w+=[^\s'\"]*"
)


def redact_secrets(text: str) -> str:
    """Return `text` without the credentials and the storage options of the URIs in it."""
    return _URI_OPTIONS_PATTERN.sub(r"\1", _URI_PASSWORD_PATTERN.sub("", text))


class DistpackError(Exception):
    """A problem with the input, the settings or the storage. The message states the remedy."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact_secrets(arg) if isinstance(arg, str) else arg for arg in args))


class InvalidRecordError(DistpackError):
    """One record cannot be used. The reader adds its file and line to the message."""


class StorageError(DistpackError):
    """A storage operation failed. This says nothing about the content of the file."""


class TransientStorageError(StorageError):
    """A storage operation failed in a way that a retry may fix, such as by a timeout."""


class CorruptFileError(DistpackError):
    """A scratch or cache file is not what was written. The driver deletes and rebuilds it."""

    def __init__(self, location: str, cause: str) -> None:
        super().__init__(f"{location} is corrupt ({cause}).")
        self.location, self.cause = location, cause

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return CorruptFileError, (self.location, self.cause)
