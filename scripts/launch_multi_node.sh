#!/usr/bin/env bash
# Train on several hosts: run this on each, with its own NODE_RANK and the same overrides.
#
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=first-host scripts/launch_multi_node.sh model=rgcn
#
# MASTER_PORT: default 29500. NPROC: ranks on each host (default: one for each GPU).
# MAX_RESTARTS: default 0. PYTHON: default python3. The run folder is on the host with NODE_RANK=0.
set -euo pipefail

exec "${PYTHON:-python3}" -m torch.distributed.run \
  --nnodes "${NNODES:?set it to the number of hosts}" \
  --node-rank "${NODE_RANK:?set it to the number of this host, from 0}" \
  --master-addr "${MASTER_ADDR:?set it to the host that has NODE_RANK=0}" \
  --master-port "${MASTER_PORT:-29500}" \
  --nproc-per-node "${NPROC:-gpu}" --max-restarts "${MAX_RESTARTS:-0}" \
  "$(dirname "$0")/../train.py" "$@"
