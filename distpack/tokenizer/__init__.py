"""Loads tokenizers and encodes text with them."""
