"""The output directory and the lease that protects it."""
