"""What a run offers beside its workers: the control socket, profiles, stdin, pdb, events, sharing and Slurm."""
