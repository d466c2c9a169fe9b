"""Benchmarks of speed and of robustness, beside other ways to checkpoint. See docs/benchmarks.md."""
