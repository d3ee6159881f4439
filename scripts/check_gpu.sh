#!/usr/bin/env bash
# Check Heddle on a GPU, in under ten minutes. Each part names what it lacks in PYTHON.
#
#   scripts/check_gpu.sh [PYTHON [PART...]]
#
# The parts are train, tests, steps and kernels, and on request tiles. Each runs even if an earlier
# one fails, and takes over the time that those have left.
#   RESULTS=FILE   gets a copy of all output as it comes (runs/check_gpu.txt)
#   LIMIT=SECONDS  for all parts together (570)
#   REHEARSE=1     runs on the host at a small size, which shows only that this script works
set -uo pipefail
python=${1:-python3}
parts=("${@:2}")
[[ ${#parts[@]} -gt 0 ]] || parts=(train tests steps kernels)
declare -A shares=([train]=4 [tests]=5 [steps]=3 [kernels]=1 [tiles]=3)
# What each part imports beyond what all do. None needs DuckDB, wandb or the newest pyarrow.
common="torch triton numba numpy pyarrow hydra pydantic filelock platformdirs psutil threadpoolctl tqdm xxhash yaml"
declare -A needs=([tests]="pytest xdist torch_geometric pandas scipy" [steps]=torch_geometric)
report_needs="jinja2 lightgbm matplotlib scipy sklearn"
root=$(cd "$(dirname "$0")/.." && pwd)
results=$(realpath -m "${RESULTS:-$root/runs/check_gpu.txt}")
[[ $python != */* ]] || python=$(realpath -s "$python")
cd "$root" || exit 2

shares_left=0
for part in "${parts[@]}"; do
    [[ ${shares[$part]:-} ]] || { echo "No part is called $part. Choose from: ${!shares[*]}" >&2; exit 2; }
    shares_left=$((shares_left + ${shares[$part]}))
done
devices=gpu graph_scale=1 kernel_scale=1
if [[ ${REHEARSE:-} ]]; then
    devices=cpu graph_scale=0.002 kernel_scale=0.00002
    export CUDA_VISIBLE_DEVICES='' TRITON_INTERPRET=1
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 PYTHONFAULTHANDLER=1
ulimit -c 0

# Runs Python until the part's deadline. SIGABRT makes each of its processes print the stack of
# every thread, even of one that waits inside a kernel.
timed() {
    timeout --signal=ABRT --kill-after=5 $((deadline > SECONDS ? deadline - SECONDS : 1)) "$python" "$@"
}

can_import() {
    "$python" - "$1" <<'END'
import sys
from importlib.util import find_spec

if missing := [name for name in sys.argv[1].split() if not find_spec(name)]:
    sys.exit(f"{sys.executable} cannot import {', '.join(missing)}. Install them with pip.")
END
}

describe() {
    "$python" - "$devices" <<'END'
import sys
from importlib.metadata import version

import torch

if sys.argv[1] == "gpu" and not torch.cuda.is_available():
    sys.exit("This torch finds no GPU. REHEARSE=1 tries the script on the host.")
card = torch.cuda.get_device_name() if sys.argv[1] == "gpu" else "A rehearsal on the host"
print(f"{card}: torch {torch.__version__}, CUDA {torch.version.cuda}, Triton {version('triton')}")
END
}

# The check at first use, which a run would pass over with a warning.
check_kernels() {
    timed - "$1" <<'END'
import sys

import torch
from heddle.ops import cuda
from heddle.ops.cuda.check import compare_with_reference

device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
compare_with_reference(cuda, device, getattr(torch, sys.argv[1]))
print(f"The Triton kernels for {sys.argv[1]} agree with the reference.")
END
}

train_on() {
    local job=("devices=$1" "run_dir=$scratch/$2")
    timed train.py "${job[@]}" tracking=none trainer.epochs=2 "report.enabled=$report" &&
        timed predict.py "${job[@]}" "output=$scratch/$2.parquet"
}

# The jobs beside the run use idle cores to compile the kernels that the later parts need.
train() {
    local beside=() status report=true
    can_import "$report_needs" || { report=false; echo "So these runs write no report."; }
    for dtype in float32 bfloat16 float16 int64; do
        check_kernels "$dtype" & beside+=($!)
    done
    OMP_NUM_THREADS=2 train_on cpu beside >"$scratch/log" 2>&1 & beside+=($!)
    train_on "$devices" run
    status=$?
    for job in "${beside[@]}"; do
        wait "$job" || status=$((status ? status : $?))
    done
    echo "The same run on the host, for comparison: $(grep '^{"valid"' "$scratch/log" || cat "$scratch/log")"
    return "$status"
}

tests() {
    OMP_NUM_THREADS=1 timed -m pytest tests/devices -q -n logical --maxprocesses 16 --dist worksteal \
        --failures-at-once --tb=short --continue-on-collection-errors -p no:cacheprovider \
        --deselect tests/devices/test_triton.py::test_every_kernel_compiles_for_ampere_and_hopper
}

check() {
    local verdicts=() status=0 started verdict
    can_import "$common" && describe || return 2
    for part in "${parts[@]}"; do
        started=$SECONDS
        deadline=$((SECONDS + (${LIMIT:-570} - SECONDS) * ${shares[$part]} / shares_left))
        shares_left=$((shares_left - ${shares[$part]}))
        printf '\n== %s, for at most %d s\n' "$part" $((deadline - SECONDS))
        can_import "${needs[$part]:-}" && case $part in
        train) train ;;
        tests) tests ;;
        steps) timed scripts/benchmarks/gpu.py steps --scale "$graph_scale" ;;
        *) timed scripts/benchmarks/gpu.py "$part" --scale "$kernel_scale" ;;
        esac
        case $? in
        0) verdict=passed ;;
        124) verdict="RAN OUT OF TIME" status=1 ;;
        *) verdict=FAILED status=1 ;;
        esac
        verdicts+=("$part: $verdict after $((SECONDS - started)) s")
        echo "== ${verdicts[-1]}"
    done
    printf '%s\n' "" "== Summary" "${verdicts[@]}" "All output is in $results"
    return "$status"
}

mkdir -p "$(dirname "$results")"
check 2>&1 | tee "$results"
