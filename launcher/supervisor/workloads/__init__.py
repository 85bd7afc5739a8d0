"""What a run starts: one group of ranks, or a queue of independent tasks."""
