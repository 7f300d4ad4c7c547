"""Converts chat and preference records to token ids and labels."""
