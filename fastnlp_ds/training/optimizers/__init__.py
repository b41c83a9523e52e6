"""The user's optimizers as the script sees them: their state, their own steps, and those outside the Trainer."""
