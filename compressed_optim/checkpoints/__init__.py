"""Atomic checkpoints of every rank's state."""
