"""Runs the compiled kernels of other processors, a job at a time, under emulators."""
