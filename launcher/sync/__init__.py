"""The launcher's side of --sync: which files travel, and sending them."""
