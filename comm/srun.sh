#!/usr/bin/env bash
#SBATCH --job-name=compressed-optim
#
# Runs compressed-optim under Slurm, as a batch job or at once. Its arguments are the command's:
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 comm/srun.sh train --steps 200
#   NODES=2 RANKS_PER_HOST=2 comm/srun.sh doctor
#
# Ask for a task per GPU. With --gpus-per-task=1 each rank finds its GPU too, but where Slurm hides
# the others, NCCL may be unable to use the direct links between them.
#
# The ranks meet on the step's first node, at a port that follows from the job and the step. Set
# MASTER_ADDR or MASTER_PORT to choose others. For "comm_backend_name": "mpi", set SLURM_MPI_TYPE
# to pmix or pmi2, whichever your MPI speaks.
set -euo pipefail

# Without this, a rank that dies on its own leaves the others waiting.
options=(--kill-on-bad-exit=1)
if [ -z "${SLURM_JOB_ID:-}" ]; then  # an allocation knows its shape already
  options+=(--nodes="${NODES:-1}" --ntasks-per-node="${RANKS_PER_HOST:-2}")
fi
# Since Slurm 22.05, srun does not take this over from sbatch.
if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then
  options+=(--cpus-per-task="$SLURM_CPUS_PER_TASK")
fi

exec srun "${options[@]}" compressed-optim "$@"
