"""The algorithms that train a tokenizer model from word counts."""
