"""The launcher's side of each host: its link, its state, and the pool of them all."""
