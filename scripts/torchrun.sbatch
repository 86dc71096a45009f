#!/bin/bash
# As train.sbatch, but SLURM starts one torchrun on each node, and that starts a rank for each of its GPUs:
#   sbatch scripts/torchrun.sbatch data.root=/data/photos run_dir=/shared/runs/photos
#SBATCH --job-name=samestep
#SBATCH --nodes=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

first_node=${MASTER_ADDR:-$(scontrol show hostnames | head -n 1)}
# By default SIGUSR1 kills torchrun, and a signal that it does pass on leaves its ranks only 30 seconds to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec srun --kill-on-bad-exit=1 --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    torchrun --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2 \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$first_node:$((25000 + SLURM_JOB_ID % 5000))" train.py "$@"
