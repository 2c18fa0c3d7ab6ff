"""The part of the `torch` engine that imports PyTorch."""
