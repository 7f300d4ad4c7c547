"""Building blocks for the numba kernels of every stage."""
