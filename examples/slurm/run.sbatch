#!/usr/bin/env bash
# Answers a file of requests with one rank for each task, in as many time slots as that takes.
#
#   sbatch --ntasks-per-node=2 --gres=gpu:2 run.sbatch --model MODEL -i in.jsonl -o out.jsonl
#
#SBATCH --job-name=lockstep-run
#SBATCH --nodes=2
#SBATCH --ntasks=4
# A GPU's rank needs one CPU for itself, and one for NCCL.
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
# Slurm sends USR1 to the tasks two minutes before the time limit.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

job=$SLURM_JOB_ID
# Some versions of srun do not take --cpus-per-task from the job.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" lockstep run "$@"
status=$?

# 75 means interrupted. A job that was cancelled is in neither of these states, and must stay cancelled.
if [ "$status" = 75 ] && [[ $(squeue --noheader --jobs="$job" --format=%T) =~ ^(RUNNING|SIGNALING)$ ]]; then
  scontrol requeue "$job"
fi
exit "$status"
