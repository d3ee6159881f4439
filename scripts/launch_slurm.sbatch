#!/usr/bin/env bash
# Train under SLURM. Submit from the checkout; options before the script override those below.
#
#   sbatch --nodes 4 scripts/launch_slurm.sbatch model=rgcn data=tables data.path=shop/graph.yaml
#
# The run is kept in runs/slurm-JOB, and a requeued job continues it. SIGTERM two minutes before the
# time limit saves the state.
#
#SBATCH --job-name=heddle
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${hosts%%$'\n'*} NNODES=$SLURM_JOB_NUM_NODES
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# A later override wins, so the user's run_dir replaces this one.
# shellcheck disable=SC2016  # Each task has its own SLURM_NODEID.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
  bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' heddle "$SLURM_SUBMIT_DIR/scripts/launch_multi_node.sh" \
  "run_dir=runs/slurm-$SLURM_JOB_ID" "resume=$([[ ${SLURM_RESTART_COUNT:-0} -gt 0 ]] && echo true || echo false)" "$@"
