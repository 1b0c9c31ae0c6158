#!/bin/bash
# One task of the array that `mrc-ds reproduce RECIPES --submit` submits, or the job that makes its files.
#
# Ask for the partition, account, time, nodes, GPUs and CPUs with sbatch's own options, such as
# --gpus-per-node=4 --cpus-per-gpu=4. docs/cluster.md has examples.
#SBATCH --job-name=mrc-reproduce
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

# Slurm runs a copy of this file, so ask it where the original is.
original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p' | sed -n '1{s/\.sh .*/.sh/;p}')
here=$(dirname "$original")
[[ -f $here/job.sh ]] || here=$SLURM_SUBMIT_DIR/slurm
source "$here/job.sh" || exit 2

run_ranks reproduce "$@" --task "$SLURM_ARRAY_TASK_ID"
