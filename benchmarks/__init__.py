"""Timings of this project beside PyTorch. See docs/benchmarks.md."""

import os

# JAX would otherwise take most of a card's memory, which PyTorch has to share.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
