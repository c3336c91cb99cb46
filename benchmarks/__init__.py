"""One script for each question: race, convergence, kernels and scaling. The rest supports them."""
