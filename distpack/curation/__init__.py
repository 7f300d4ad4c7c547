"""The algorithms that find duplicate and contaminated documents, without I/O."""
