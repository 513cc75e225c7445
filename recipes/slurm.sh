#!/usr/bin/env bash
# Train a recipe on several machines. Ten minutes before the time limit the run is told to save and stop. If the job
# has saved a checkpoint, then or earlier, it is queued again.
#
#   sbatch --nodes=4 --time=12:00:00 recipes/slurm.sh RECIPE [KEY=VALUE]...
#
# Submit it with seqshard's environment active, from a folder that all machines share. See docs/scaling.md.
# It reads ACCELERATE_CONFIG, RANKS_PER_NODE and MASTER_PORT. If a step and a save take over nine minutes, signal
# earlier and wait longer, as with --signal=B:USR1@2700 and TORCH_ELASTIC_SHUTDOWN_TIMEOUT=2640.
#SBATCH --job-name=seqshard
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${1:?Name a recipe: sbatch recipes/slurm.sh RECIPE}"
# A recipe that chooses its own sharding needs a config that only starts the ranks.
sharding=$({ cat "$1" 2>/dev/null || true; printf '\n%s' "${@:2}"; } | sed -nE 's/^sharding *[:=]//Ip' | tail -n 1)
[[ ${sharding%%#*} =~ ddp|sdp|zero ]] && default=ddp || default=nodes
config=${ACCELERATE_CONFIG:-recipes/accelerate/$default.yaml}
ranks_per_node=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:?This job has no GPU. Ask for some, or set RANKS_PER_NODE.}}
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
# How long a launcher leaves its ranks between SIGTERM and SIGKILL. Keep it under the 600 seconds of --signal.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-540}
# Whatever the recipe says, a job that was queued again goes on from its checkpoint.
((${SLURM_RESTART_COUNT:-0} == 0)) || set -- "$@" resume=true
# These get the lines that a run prints when it has saved a checkpoint, and when it has saved its final model.
progress=$(mktemp) finished=$(mktemp)
trap 'rm -f "$progress" "$finished"' EXIT

# Through scancel, because srun answers a SIGTERM of its own by killing the tasks.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID" || true' USR1

# The single quotes leave SLURM_NODEID for each machine to fill in.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' accelerate \
  --config_file "$config" \
  --num_machines "$SLURM_JOB_NUM_NODES" \
  --num_processes $((SLURM_JOB_NUM_NODES * ranks_per_node)) \
  --main_process_ip "${hosts%%$'\n'*}" \
  --main_process_port "${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
  --deepspeed_multinode_launcher standard \
  -m seqshard train "$@" > >(sed -u -e "/^Saved .*checkpoint-/w $progress" -e "/^Checkpoint: /w $finished") &
step=$!

# The trap cuts a wait short. The last wait only reads the status.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

if $out_of_time && ((status != 0)) && [[ ! -s $finished ]]; then
  if [[ -s $progress ]]; then
    echo "The time limit is near, so job $SLURM_JOB_ID is queued again, to go on from its last checkpoint."
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "The time limit is near, but job $SLURM_JOB_ID has saved no checkpoint and would only repeat its work, so it" \
      "is not queued again. Raise --time, or lower train.save_minutes." >&2
  fi
fi
exit "$status"
