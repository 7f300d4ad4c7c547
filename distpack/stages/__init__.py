"""The distributed stages of a job, written once against `Runner`."""

# The modules of the functions that tasks run, for workers to import while they are idle.
COUNT_MODULE_NAME = f"{__name__}.count"
ENCODE_MODULE_NAME = f"{__name__}.encode"
PACK_MODULE_NAME = f"{__name__}.pack.shards"
