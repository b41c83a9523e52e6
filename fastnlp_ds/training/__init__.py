"""Setting training up, and taking its steps."""
