#!/bin/bash
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --time=10

# One worker for each allocated GPU. With `exec`, a signal that `--signal=B:USR1@120` asks for
# reaches the launcher, which passes it on to the workers that handle it.
exec launch examples/train.py
