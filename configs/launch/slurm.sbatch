#!/usr/bin/env bash
# sbatch configs/launch/slurm.sbatch train.py [arguments]
# One task is one rank. Name the cards as your cluster does, such as --gres=npu:8. Ask for them by the node: with
# --gpus-per-task, each task is shown one card alone, and NCCL cannot reach the others.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Five minutes before the time limit, PreemptionCallback saves and exits with 75. Slurm would then kill the tasks that
# are still ending, and report their code instead. So a task that ends with 75 leaves a file, and reports success.
export PREEMPTED="$PWD/.preempted-$SLURM_JOB_ID"
rm -f "$PREEMPTED"  # when Slurm itself requeues a job, it kills this script before the end
# shellcheck disable=SC2016
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c '
  trap : USR1 TERM
  python "$@"
  code=$?
  [ "$code" = 75 ] && touch "$PREEMPTED" || exit "$code"
' task "$@"
code=$?

if rm "$PREEMPTED" 2>/dev/null; then
  scontrol requeue "$SLURM_JOB_ID"
  exit 75
fi
exit "$code"
