"""Normalization, pre-tokenization and word interning, shared by training and encoding."""
