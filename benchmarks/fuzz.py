"""Feeds corrupt files of every format to the readers, which may raise only `DistpackError`."""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.formats import WRITERS
from distpack import DistpackError
from distpack.corpus.files import Corpus
from distpack.corpus.reader import InputSplitReader, build_text_parser
from distpack.driver.job_config import build_job_config

_FRAGMENTS = [b"\0", b"\xff", b'"', b"\\", b"\n", b"\r", b"[", b"{", b",", b"\\ud800"]
_FRAGMENTS.append(b"\xef\xbb\xbf")  # the UTF-8 byte order mark


def read_texts(path: Path, input_split_bytes: int | None = None, **settings: object) -> list[str]:
    settings = {"inputs": path, "output": "unused", "vocab_size": 1, **settings}
    job = build_job_config("train", settings)
    texts = []
    for input_split in Corpus(job).build_input_splits(input_split_bytes):
        parser = build_text_parser(input_split.text_field)
        for batch in InputSplitReader(input_split, parser, job.input.skip_bad):
            texts += map(bytes.decode, batch.items)
    return texts


def _corrupt_bytes(data: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(len(data) + 1)
        replacement = rng.choice(
            [b"", rng.randbytes(1), rng.choice(_FRAGMENTS) * rng.choice([1, 1, 2000])]
        )
        deleted_length = rng.choice([0, 1, 1, 1, 1, 9, len(data)])
        data = data[:offset] + replacement + data[offset + deleted_length :]
    return data


def fuzz_readers(case_count: int, seed: int) -> Counter[str]:
    """Count the files that were read, and those refused by an error that names the file."""
    texts = [f'Text {index}: "é", 中\n' * index for index in range(1, 12)]
    valid_files = {suffix: serialize(texts) for suffix, serialize in WRITERS.items()}
    valid_files["txt"] = texts[5].encode()
    rng, outcome_counts = random.Random(seed), Counter[str]()
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(case_count):
            suffix = rng.choice(list(valid_files))
            path = Path(directory, f"case.{suffix}")
            path.write_bytes(_corrupt_bytes(valid_files[suffix], rng))
            try:
                read_texts(path, rng.choice([None, 700]), skip_bad=rng.random() < 0.3)
                outcome = "read"
            except DistpackError as error:
                outcome = "refused" if str(path) in str(error) else f"no file name in: {error}"
            outcome_counts[outcome] += 1
    return outcome_counts


if __name__ == "__main__":
    argument_parser = argparse.ArgumentParser(description=__doc__)
    argument_parser.add_argument("--cases", type=int, default=100_000)
    argument_parser.add_argument("--seed", type=int, default=0)
    arguments = argument_parser.parse_args()
    print(dict(fuzz_readers(arguments.cases, arguments.seed)))
