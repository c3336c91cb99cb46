"""Whole training runs, for the race and for the benchmarks of the final loss."""
