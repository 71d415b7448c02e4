"""Checks, numerics, autograd, storage and layouts: what every other package may import."""
