"""Measurements of speed, memory and recovery. Each module runs with `python -m`."""
