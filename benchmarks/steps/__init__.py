"""The two ways to time a step without a network, and the bandwidth of its kernels."""
