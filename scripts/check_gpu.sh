#!/usr/bin/env bash
# Check Heddle on a real GPU: parity with the CPU, then timings. It stops within ten minutes.
# Usage: scripts/check_gpu.sh [PYTHON], where PYTHON has Heddle's dependencies, pytest and pandas.
set -uo pipefail
python=${1:-python3}
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} WANDB_MODE=disabled

"$python" - <<'END' || exit 2
import sys
import torch

if not torch.cuda.is_available():
    sys.exit("This torch finds no GPU.")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda}")
END

# Each part runs even if an earlier one fails, so that one visit to a GPU shows all faults.
status=0
timeout 330 "$python" -m pytest -q tests/devices -k "not ampere_and_hopper" || status=1
timeout 240 "$python" scripts/benchmarks/gpu.py || status=1
exit "$status"
