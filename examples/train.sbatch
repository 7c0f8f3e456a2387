#!/bin/bash
# Trains until the run has finished, over as many jobs as that takes. Submit it where `patchmill` is on the PATH:
#   sbatch --mem=32G examples/train.sbatch CORPUS --out RUN
#   sbatch --mem-per-gpu=32G --nodes=2 --ntasks-per-node=8 --gpus-per-task=h100:1 examples/train.sbatch CORPUS --out RUN
#
# SLURM refuses a job that asks for one thing in two ways. So memory is left to you or to the cluster's default, and a
# GPU's type goes into --gpus-per-task, not --gres.
#
#SBATCH --job-name=patchmill
#SBATCH --nodes=1 --ntasks-per-node=1
#SBATCH --gpus-per-task=1 --cpus-per-task=8
#SBATCH --time=04:00:00 --signal=USR1@120
#SBATCH --requeue --open-mode=append

# A job that is submitted from within another inherits that one's requests, which srun would mix with its own.
# Without them, the step has all that this job was given.
unset "${!SLURM_MEM_@}" "${!SLURM_CPU_BIND@}" SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_CPUS_PER_GPU

# --cpus-per-task     some versions of srun do not inherit it
# --gpu-bind          NCCL needs to see the node's other GPUs; each rank picks its own
# --kill-on-bad-exit  the first rank to exit with 75 must not get the rest killed,
# --wait              but nor may they wait long for one that failed to start
# --device cuda       a GPU that torch cannot use must end the job, not leave it to the CPU; a later --device wins
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --gpu-bind=none --kill-on-bad-exit=0 --wait=120 \
  patchmill train --device cuda "$@" &
step=$!

# This shell must outlive the ranks, so it has srun pass on a signal that was sent to the shell.
trap 'kill -USR1 $step 2>/dev/null' USR1 TERM
while kill -0 $step 2>/dev/null; do wait $step; done  # a trap cuts a wait short
wait $step
status=$?

# A job that was cancelled also ends with 75, and `scontrol requeue` would bring it back.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
if [[ $status == 75 && $(squeue --noheader --jobs="$job" --format=%T) =~ RUNNING|SIGNALING ]]; then
  scontrol requeue "$job"
fi
exit $status
