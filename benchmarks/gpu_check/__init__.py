"""`make gpu-check`: tests, training and the benchmark on a GPU, with one report."""
