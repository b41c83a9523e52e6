#!/usr/bin/env bash
# Run on every host, with its own NODE_RANK:
#   NODE_RANK=0 MASTER_ADDR=10.0.0.1 configs/launch/torchrun.sh train.py [arguments]
set -euo pipefail

exec torchrun \
  --nnodes "${NUM_HOSTS:-2}" \
  --nproc-per-node "${RANKS_PER_HOST:-8}" \
  --node-rank "${NODE_RANK:?set it to 0 on the first host, 1 on the second}" \
  --master-addr "${MASTER_ADDR:?set it to the address of the first host}" \
  --master-port "${MASTER_PORT:-29500}" \
  "$@"
