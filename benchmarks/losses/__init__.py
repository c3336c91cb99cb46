"""The race's entrants train three models, for benchmarks/convergence.py."""
