"""The gradient statistics, and the guards that act on them."""
