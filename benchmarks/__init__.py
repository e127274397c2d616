"""Timings of this project beside PyTorch. See docs/benchmarks.md."""
