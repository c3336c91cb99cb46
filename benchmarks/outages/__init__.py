"""The parts of the benchmark of hosts that come and go."""
