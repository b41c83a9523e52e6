"""DeepSpeed's side of spread experts, tensor parallelism and sequence parallelism."""
