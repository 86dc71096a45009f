# Nodes, tasks and GPUs follow from trainer.num_nodes and trainer.devices.
wait: true
min_nodes: null # the job starts, and goes on after a lost node, on as few as these

# The rest goes to hydra-submitit-launcher.
name: samestep # the name of the job
partition: null # null: the cluster's default
account: null
qos: null
constraint: null
timeout_min: 240 # the time limit in minutes, at which the job saves and is requeued
signal_delay_s: 120 # seconds of warning before the limit: two steps and a save must fit in them
cpus_per_task: null # the cores of each rank. null: 8 with GPUs, else 1
mem_gb: null # the memory of each node
array_parallelism: 16 # jobs of a sweep that run at once
setup: [] # shell lines to run first, such as "module load cuda"
additional_parameters: {} # any other sbatch option
