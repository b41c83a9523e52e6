#!/usr/bin/env bash
# Run on the first host. It reaches the others through pdsh, and needs SSH without a password:
#   configs/launch/deepspeed.sh train.py [arguments]
# It copies this shell's NCCL*, HCCL* and ASCEND* variables to every host, so set no per-host one (HCCL_IF_IP) here.
set -euo pipefail

exec deepspeed \
  --hostfile "${HOSTFILE:-$(dirname "$0")/hostfile}" \
  --master_port "${MASTER_PORT:-29500}" \
  --no_local_rank \
  "$@"
