"""Packing algorithms, which do no I/O."""
