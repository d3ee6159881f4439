#!/usr/bin/env bash
# Train on all GPUs of this host. Arguments are Hydra overrides, as train.py takes them.
#
#   scripts/launch_multi_gpu.sh model=rgcn run_dir=runs/mine
#   NPROC=2 scripts/launch_multi_gpu.sh devices=cpu
#
# NPROC: ranks (default: one for each GPU). MAX_RESTARTS: default 0. PYTHON: default python3.
set -euo pipefail

exec "${PYTHON:-python3}" -m torch.distributed.run \
  --nnodes 1 --nproc-per-node "${NPROC:-gpu}" --max-restarts "${MAX_RESTARTS:-0}" \
  --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --rdzv-conf is_host=true --local-addr 127.0.0.1 \
  "$(dirname "$0")/../train.py" "$@"
