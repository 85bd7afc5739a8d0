"""Inside each worker: where it waits, and what it raised. Standard library only."""
