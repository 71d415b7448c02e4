"""Worked examples on real data. Run them as modules from the root of the repository."""
