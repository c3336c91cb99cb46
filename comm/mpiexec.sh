#!/usr/bin/env bash
# Runs compressed-optim under MPI. Its arguments are the command's:
#
#   comm/mpiexec.sh train --steps 200
#   HOSTS=gpu1,gpu2 RANKS_PER_HOST=8 comm/mpiexec.sh doctor
#
# It needs mpi4py (pip install ".[mpi]"), and the mpiexec of the MPI that mpi4py loads. Where there
# is no MPI, pip install mpich brings one. Every host needs the same environment at the same path.
#
# The bits travel over NCCL if each rank has a GPU, and otherwise over MPI. A config's
# comm_backend_name chooses for itself.
set -euo pipefail

per_host=${RANKS_PER_HOST:-2}
IFS=, read -ra hosts <<<"${HOSTS:-localhost}"
slots=$(IFS=,; echo "${hosts[*]/%/:$per_host}")  # gpu1:8,gpu2:8

# By its full path, because the shells that mpiexec opens on other hosts have their own PATH.
program=$(command -v compressed-optim) || { echo "compressed-optim is not on PATH" >&2; exit 127; }
exec mpiexec -n $((${#hosts[@]} * per_host)) -host "$slots" "$program" "$@"
