"""Collectives over Gloo and NCCL, over MPI, and between threads."""
