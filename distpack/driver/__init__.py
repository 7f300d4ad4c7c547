"""Validates a job, chooses its runner and runs its stages in order."""
