"""How singular values, and functions of them, are computed."""

from torchortho._linalg.decomposition import Decomposition
from torchortho._linalg.factors import of_product, root
from torchortho._linalg.methods import exact_method

__all__ = ["Decomposition", "exact_method", "of_product", "root"]
