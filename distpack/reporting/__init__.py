"""Describes and verifies a finished output."""
