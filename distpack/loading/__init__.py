"""From shards to a training step and a decode step. Nothing here needs Ray."""
