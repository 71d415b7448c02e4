"""Speed, memory and accuracy measurements. Run each module with ``python -m``."""
