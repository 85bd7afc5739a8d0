"""Asking Slurm's controller about a job, and what its answers mean."""
