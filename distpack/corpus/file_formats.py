"""Derives the format and the compression of a file from its name."""

from typing import NamedTuple

from distpack.config import InputFormat

FORMATS_BY_SUFFIX: dict[str, InputFormat] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_COMPRESSIONS_BY_SUFFIX = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".xz": "xz",
}
# The suffixes of source code, markup and configuration, and the usual names that have no suffix.
_SOURCE_CODE_NAMES = """
    adoc asm bash bat bazel bzl c cc cfg cjs clj cmake cpp cs css cu cuh cxx dart el erl ex exs f
    f90 fs go gradle graphql groovy h hh hpp hs htm html ini java jinja jl js jsx kt kts lean less
    lisp lua m mdx mjs mk ml mli mm nim nix php pl pm proto ps1 pxd py pyi pyx r rb rs rst s sass
    scala scm scss sh sol sql sv svelte swift tcl tex tf toml ts tsx v vb vhd vim vue yaml yml zig
    zsh dockerfile gemfile makefile rakefile
"""
_SOURCE_CODE_EXTENSIONS = frozenset(_SOURCE_CODE_NAMES.split())
# Images, audio, video, fonts, compiled code and model weights, from which no format reads text.
_BINARY_NAMES = """
    avif bmp class dll dylib eot exe flac gif icns ico jar jpeg jpg m4a mo mov mp3 mp4 o ogg onnx
    otf png pyc pyd safetensors so tif tiff ttf wasm wav webm webp woff woff2
"""
BINARY_SUFFIXES = frozenset(f".{name}" for name in _BINARY_NAMES.split())
GENERATED_SUFFIXES = frozenset((".lock", ".map", ".sum", ".svg"))  # text, but not source code
ARCHIVE_SUFFIXES = frozenset((".7z", ".lz4", ".rar", ".tar", ".tgz", ".zip"))


class FileType(NamedTuple):
    suffix: str  # lowercase, and without the suffix of the compression
    format: InputFormat | None
    compression: str | None
    is_source_code: bool
    stem: str  # the path without either suffix


def get_file_type(path: str) -> FileType:
    stem, *extensions = path.rpartition("/")[2].lower().split(".")
    compression = _COMPRESSIONS_BY_SUFFIX.get(f".{extensions[-1]}") if extensions else None
    if compression:
        extensions.pop()
    suffix = f".{extensions[-1]}" if extensions else ""
    is_source_code = (
        suffix[1:] in _SOURCE_CODE_EXTENSIONS
        if suffix
        else stem.endswith("file") and stem in _SOURCE_CODE_EXTENSIONS
    )
    path_stem = path.rsplit(".", bool(suffix) + bool(compression))[0]
    return FileType(suffix, FORMATS_BY_SUFFIX.get(suffix), compression, is_source_code, path_stem)
