"""The host's side of `--share` and `launch fetch`."""
