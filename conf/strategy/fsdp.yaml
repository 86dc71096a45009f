name: fsdp # FSDP2: parameters, gradients and optimizer state are sliced over the ranks
