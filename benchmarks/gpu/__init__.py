"""The GPU engines beside their baselines: `python -m benchmarks.gpu`."""
