"""Length histograms in compressed form. The driver holds one for each document partition."""

from compression import zstd
from typing import NamedTuple

import numpy as np

from distpack.packing.best_fit import LengthHistogram


class CompressedHistogram(NamedTuple):
    """The length deltas and the counts are small, so their upper byte planes compress well."""

    data: bytes
    sequence_count: int

    @classmethod
    def from_histogram(cls, histogram: LengthHistogram) -> CompressedHistogram:
        values = np.concatenate([np.diff(histogram.lengths, prepend=0), histogram.counts])
        byte_planes = values.astype("<u4").view(np.uint8).reshape(-1, 4).T
        return cls(zstd.compress(byte_planes.tobytes(), 1), int(histogram.counts.sum()))

    def decompress(self) -> LengthHistogram:
        byte_planes = np.frombuffer(zstd.decompress(self.data), np.uint8).reshape(4, -1)
        values = np.stack(list(byte_planes), axis=1).view("<u4").astype(np.int64)
        length_deltas, counts = values.reshape(2, -1)
        return LengthHistogram(length_deltas.cumsum(), counts)
