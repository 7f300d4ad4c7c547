"""Rebuilds corrupt scratch and cache files. Deleting a file invalidates its task's commit."""

import logging
from collections import Counter
from collections.abc import Callable

from distpack import storage
from distpack.errors import CorruptFileError, DistpackError

logger = logging.getLogger(__name__)

# Each file costs one more pass over the commits, so beyond this their directory is rebuilt.
MAX_CORRUPT_FILES = 8


def run_rebuilding_corrupt_files[Result](run_stages: Callable[[], Result]) -> Result:
    """Call `run_stages`, which resumes from its commits, until it reads no corrupt file."""
    corrupt_counts: Counter[str] = Counter()  # by directory
    while True:
        try:
            return run_stages()
        except CorruptFileError as error:
            location, message = error.location, str(error)
        directory = storage.get_parent(location)
        corrupt_counts[directory] += 1
        if corrupt_counts[directory] > 2 * MAX_CORRUPT_FILES:
            raise DistpackError(
                f"{message} That directory keeps corrupting the files that are written to it. "
                "Check the disk and the memory, or choose another with --scratch or --cache."
            )
        if corrupt_counts[directory] == MAX_CORRUPT_FILES:
            logger.warning("%s Rebuilding its directory.", message)
            storage.delete_directory(directory)
        else:
            logger.warning("%s Rebuilding it.", message)
            storage.delete_files([location])
