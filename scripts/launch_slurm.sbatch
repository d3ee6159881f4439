#!/usr/bin/env bash
# Train under SLURM. Submit from the checkout; options before the script override those below.
#
#   sbatch --nodes 4 scripts/launch_slurm.sbatch model=rgcn data=tables data.path=shop/graph.yaml
#
# The run is kept in runs/slurm-JOB. Two minutes before the time limit it saves its state, and the
# job is requeued to continue it, up to MAX_REQUEUES times (default 20).
#
#SBATCH --job-name=heddle
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
#SBATCH --requeue
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${hosts%%$'\n'*} NNODES=$SLURM_JOB_NUM_NODES
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# SLURM's --requeue covers preemption and failed nodes, but not the time limit. The ranks get their
# signal through scancel, because srun would answer a SIGTERM by killing them.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID" || true' USR1
# On preemption SLURM sends SIGTERM to everything. The job must last until the ranks have saved.
trap : TERM
restarts=${SLURM_RESTART_COUNT:-0}

# A later override wins, so the user's run_dir replaces this one.
# shellcheck disable=SC2016  # Each task has its own SLURM_NODEID.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
  bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' heddle "$SLURM_SUBMIT_DIR/scripts/launch_multi_node.sh" \
  "run_dir=runs/slurm-$SLURM_JOB_ID" "resume=$([[ $restarts -gt 0 ]] && echo true || echo false)" "$@" &
step=$!

# A trap runs during `wait`, and not during a command in the foreground. It also ends that wait.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

if $out_of_time && ((status != 0 && restarts < ${MAX_REQUEUES:-20})); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
