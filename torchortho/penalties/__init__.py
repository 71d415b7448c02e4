"""The penalties, one family to a file. Import them from ``torchortho``."""
