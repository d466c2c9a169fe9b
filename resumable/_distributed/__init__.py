"""Several processes: agreement, state that differs by rank, and shards."""
