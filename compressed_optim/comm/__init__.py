"""Transports, and the two-stage compressed all-reduce that runs over any of them."""
