"""Running the user's optimizers on the parts of the weights that ZeRO leaves this rank."""
