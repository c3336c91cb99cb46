"""The trainer behind ``compressed-optim train``."""
