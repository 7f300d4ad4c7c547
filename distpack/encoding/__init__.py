"""Converts batches of records to token ids and labels."""
