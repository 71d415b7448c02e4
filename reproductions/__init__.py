"""The experiments of both papers, through the public API of torchortho alone."""
