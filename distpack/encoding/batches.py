"""Hashes and counts that several record encoders compute for a batch."""

from collections import Counter
from typing import Any

import numpy as np
import xxhash

from distpack.formats.chunks import IGNORE_INDEX, DocumentBatch


def hash_items(items: list[Any]) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, items), np.uint64, len(items))


def count_trained_tokens(documents: DocumentBatch) -> Counter[str]:
    labels = documents.columns["labels"]
    trained_count = int(np.count_nonzero(labels != IGNORE_INDEX))
    return Counter(encoded_tokens=len(labels), trained_tokens=trained_count)
