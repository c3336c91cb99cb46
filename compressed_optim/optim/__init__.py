"""The optimizers, their update rules and their state."""
