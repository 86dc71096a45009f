#!/bin/bash
# From the project's folder, with its environment active:
#   sbatch scripts/train.sbatch data.root=/data/photos run_dir=/shared/runs/photos
# Options before the script's name replace those below. trainer.num_nodes and trainer.devices follow them.
#SBATCH --job-name={{ cookiecutter.package_name }}
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Two minutes before the limit, the ranks save and put the job back in the queue.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

exec srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" python train.py "$@"
