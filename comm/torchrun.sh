#!/usr/bin/env bash
# Runs compressed-optim under torchrun. Its arguments are the command's:
#
#   comm/torchrun.sh train --steps 200
#
# On several hosts, run it on each, with NODE_RANK from 0 and the address of host 0:
#
#   NODES=2 NODE_RANK=0 MASTER_ADDR=gpu1 RANKS_PER_HOST=8 comm/torchrun.sh doctor
#
# If a host has several networks, name one in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME.
set -euo pipefail

if [ "${NODES:-1}" = 1 ]; then
  # This picks a free port, so that jobs on one host do not collide.
  rendezvous=(--standalone --local-addr 127.0.0.1)
else
  rendezvous=(
    --nnodes "$NODES"
    --node-rank "${NODE_RANK:?set it to the number of this host, from 0}"
    --master-addr "${MASTER_ADDR:?set it to the address of host 0}"
    --master-port "${MASTER_PORT:-29500}"
  )
fi

# One rank per GPU. torchrun gives each a single thread, unless OMP_NUM_THREADS is set.
exec torchrun "${rendezvous[@]}" --nproc-per-node "${RANKS_PER_HOST:-2}" -m compressed_optim "$@"
