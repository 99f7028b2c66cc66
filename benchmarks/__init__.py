"""Speed and memory beside eager and stock ``torch.compile``: ``python -m benchmarks --help``."""
