#!/bin/bash
#SBATCH --gpus=1
#SBATCH --ntasks-per-gpu=4
#SBATCH --time=10

# Four tasks at a time share the GPU. The closing table says how many would have fitted.
exec launch --each examples/tasks.txt examples/task.py
