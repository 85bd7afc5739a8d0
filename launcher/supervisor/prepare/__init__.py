"""The steps between connecting and starting: GPUs, claims, network and ports."""
