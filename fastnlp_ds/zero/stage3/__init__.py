"""ZeRO stage 3, where the weights themselves are sharded, and gathered as they are needed."""
