#!/usr/bin/env bash
# Runs compressed-optim under DeepSpeed's launcher. Its arguments are the command's:
#
#   comm/deepspeed.sh train --steps 200
#   HOSTFILE=hosts.txt RANKS_PER_HOST=8 comm/deepspeed.sh doctor
#
# A host file has lines such as "gpu1 slots=8". DeepSpeed reaches those hosts with pdsh and ssh.
# Only the launcher is used, not DeepSpeed's engine. Without GPUs, set DS_ACCELERATOR=cpu.
set -euo pipefail

# --num_gpus counts ranks, on CPUs too. With it, DeepSpeed overrides CUDA_VISIBLE_DEVICES.
options=(--num_gpus "${RANKS_PER_HOST:-2}" --master_port "${MASTER_PORT:-29500}")
if [ -n "${HOSTFILE:-}" ]; then
  # DeepSpeed would take a missing file to mean this host alone.
  [ -f "$HOSTFILE" ] || { echo "$HOSTFILE: no such file" >&2; exit 2; }
  options+=(--hostfile "$HOSTFILE")
fi

# The launcher adds --local_rank to the arguments, which the command accepts.
exec deepspeed "${options[@]}" --module compressed_optim "$@"
