#!/usr/bin/env bash
# Run on every host, with its own NODE_RANK:
#   NODE_RANK=0 MASTER_ADDR=10.0.0.1 configs/launch/torchrun.sh train.py [arguments]
set -euo pipefail

# Pass SIGUSR1 on to the ranks as well, and give them time to save before they are killed.
export PET_SIGNALS_TO_HANDLE="${PET_SIGNALS_TO_HANDLE:-SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1}"
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}"

exec torchrun \
  --nnodes "${NUM_HOSTS:-2}" \
  --nproc-per-node "${RANKS_PER_HOST:-8}" \
  --node-rank "${NODE_RANK:?set it to 0 on the first host, 1 on the second}" \
  --master-addr "${MASTER_ADDR:?set it to the address of the first host}" \
  --master-port "${MASTER_PORT:-29500}" \
  --max-restarts "${MAX_RESTARTS:-0}" \
  "$@"
