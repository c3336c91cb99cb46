"""The public optimizers. They keep torch's books, consult the guards, and drive a rule."""
