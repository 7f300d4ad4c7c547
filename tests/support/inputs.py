"""Writes input trees, and reads them as a job does."""

from distpack.corpus.files import Corpus
from distpack.driver.job_config import build_job_config


def write_tree(directory, files):
    """Write `files`, which maps relative paths to text or bytes, and return `directory`."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def list_corpus(inputs, **settings):
    settings = {"inputs": inputs, "output": "unused", "vocab_size": 1, **settings}
    return Corpus(build_job_config("train", settings))
