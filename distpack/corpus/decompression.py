"""Opens compressed files, so that they are read to their end or raise an error."""

import bz2
import io
import lzma
from collections.abc import Callable
from compression import zstd
from typing import Any, BinaryIO

from isal import igzip

_READ_BYTES = 16 << 10


class _MultiStreamReader(io.RawIOBase):
    """Decompresses concatenated xz or bz2 streams, which null bytes may pad.

    `lzma.open` and `bz2.open` take padding, or an error at the start of a later stream, for the
    end of the file.
    """

    def __init__(self, file: BinaryIO, create_decompressor: Callable[[], Any]) -> None:
        self._file, self._create_decompressor = file, create_decompressor
        self._decompressor, self._offset = create_decompressor(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _read_next_stream_start(self) -> bytes:
        data = self._decompressor.unused_data.lstrip(b"\0")
        while not data and (block := self._file.read(_READ_BYTES)):
            data = block.lstrip(b"\0")
        return data

    def readinto(self, buffer: Any) -> int:
        output = b""
        while not output:
            data = b""
            if self._decompressor.eof:
                if not (data := self._read_next_stream_start()):
                    return 0
                self._decompressor = self._create_decompressor()
            elif self._decompressor.needs_input and not (data := self._file.read(_READ_BYTES)):
                raise EOFError("the file ends inside a stream")
            output = self._decompressor.decompress(data, len(buffer))
        buffer[: len(output)] = output
        self._offset += len(output)
        return len(output)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self.read(1 << 20):
            pass
        offset += 0 if whence == io.SEEK_SET else self._offset
        if offset < self._offset:
            self._file.seek(0)
            self._decompressor, self._offset = self._create_decompressor(), 0
        while self._offset < offset and self.read(min(offset - self._offset, 1 << 20)):
            pass
        return self._offset


def open_decompressed(file: BinaryIO, compression: str) -> Any:
    """Return a buffered stream of the decompressed bytes of `file`."""
    if compression == "gzip":
        return igzip.open(file)
    if compression == "zstd":
        return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})
    create_decompressor = lzma.LZMADecompressor if compression == "xz" else bz2.BZ2Decompressor
    return io.BufferedReader(_MultiStreamReader(file, create_decompressor))
