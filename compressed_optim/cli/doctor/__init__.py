"""What is behind ``compressed-optim doctor``."""
