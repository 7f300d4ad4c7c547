"""Tokenizer models, which encode single words."""
