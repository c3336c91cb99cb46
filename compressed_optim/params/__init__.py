"""The parameters as flat, numbered tensors, and how ranks share them out."""
