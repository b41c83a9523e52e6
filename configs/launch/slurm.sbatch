#!/usr/bin/env bash
# sbatch configs/launch/slurm.sbatch train.py [arguments]
# One task is one rank. Name the cards as your cluster does, such as --gres=npu:8.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" python "$@"
code=$?

# Five minutes before the time limit, PreemptionCallback saves and exits with 75.
if [ "$code" = 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
