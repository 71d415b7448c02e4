"""Check, race and tune every CUDA path. Run it as ``python -m benchmarks.gpu``."""
