"""The pack stage: plans rows, shuffles sequences and writes shards."""
