name: wandb # the other keys go to Lightning's WandbLogger
project: samestep
entity: null
offline: false
