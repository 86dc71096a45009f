#!/bin/bash
# From the project's folder, with its environment active:
#   sbatch scripts/train.sbatch data.root=/data/photos run_dir=/shared/runs/photos
# Options before the script's name replace those below. trainer.num_nodes and trainer.devices follow them.
# With a range, such as --nodes=2-4, a job that loses a node goes on with the others.
#SBATCH --job-name=samestep
#SBATCH --nodes=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
# Two minutes before the limit, the ranks save and put the job back in the queue.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A job that has a number of tasks is never requeued onto fewer nodes. So it asks for one task on each node, and srun
# shares that task's cores among a rank for each GPU.
cores=${SLURM_CPUS_PER_TASK:-1}
if [ -z "$SLURM_NTASKS$SLURM_NTASKS_PER_NODE" ]; then
    export SLURM_NTASKS_PER_NODE=${SLURM_GPUS_ON_NODE:-1}
    cores=$((cores / SLURM_NTASKS_PER_NODE))
fi
exec srun --kill-on-bad-exit=1 --cpus-per-task="$cores" python train.py "$@"
