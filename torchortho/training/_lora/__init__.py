"""Penalties on LoRA adapters, and on products of factors."""
