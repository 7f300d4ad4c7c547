"""The peers' side of `benchmarks.curation`. It runs in their environment, without distpack.

    python benchmarks/curation_peers.py PEER INPUT_DIRECTORY OUTPUT_DIRECTORY [REFERENCE_DIRECTORY]

The last line of its output is the time in seconds, without imports.
"""

import os
import sys
import time
from collections.abc import Callable


def prepare_daft(input_directory: str, output_directory: str) -> Callable[[], object]:
    """Read, normalize and hash word 5-grams with FineWeb's 112 permutations."""
    import daft
    from daft.functions import minhash, normalize

    def compute_signatures() -> object:
        options = dict.fromkeys(("remove_punct", "lowercase", "nfd_unicode", "white_space"), True)
        text = normalize(daft.col("text"), **options)
        signature = minhash(text, num_hashes=112, ngram_size=5, hash_function="xxhash")
        return daft.read_json(f"{input_directory}/*.jsonl").select(signature).collect()

    return compute_signatures


def prepare_datatrove(input_directory: str, output_directory: str) -> Callable[[], object]:
    """Run the four MinHash stages, and write the removed documents to `removed`."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove.utils.hashing import HashConfig

    config = minhash.MinhashConfig(hash_config=HashConfig(hash_fc="sha1"))
    names = "signatures", "buckets", "clusters", "removed", "logs"
    signatures, buckets, clusters, removed, logs = (f"{output_directory}/{name}" for name in names)
    reader, writer = JsonlReader(input_directory), JsonlWriter(removed, compression=None)
    stages = [
        ([reader, minhash.MinhashDedupSignature(signatures, config)], 1),
        ([minhash.MinhashDedupBuckets(signatures, buckets, config=config)], config.num_buckets),
        ([minhash.MinhashDedupCluster(buckets, clusters, config)], 1),
        ([reader, minhash.MinhashDedupFilter(clusters, writer)], 1),
    ]
    return lambda: [
        LocalPipelineExecutor(steps, task_count, workers=1, logging_dir=f"{logs}/{index}").run()
        for index, (steps, task_count) in enumerate(stages)
    ]


def prepare_decontaminate(
    input_directory: str, output_directory: str, reference_directory: str
) -> Callable[[], object]:
    import decon

    return lambda: decon.detect(
        decon.Config(input_directory, reference_directory, output_directory)
    )


if __name__ == "__main__":
    os.environ["DO_NOT_TRACK"] = "1"  # Daft otherwise reports its import to a server
    run_peer = globals()[f"prepare_{sys.argv[1]}"](*sys.argv[2:])
    start_time = time.perf_counter()
    run_peer()
    print(f"\n{time.perf_counter() - start_time:.3f}")
