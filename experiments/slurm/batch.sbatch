#!/usr/bin/env bash
# Fit one model to many data sets on eight GPUs of two machines:
#     sbatch batch.sbatch genes.proppa cells.csv gene
# If the job is requeued or runs out of time, the same command goes on from the checkpoint.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

# JAX reads the job's layout from Slurm, and gives each task one GPU.
srun proppa batch "$1" --data "$2" --by "$3" --seed 1 --distributed --checkpoint fits_checkpoint -o fits.nc
