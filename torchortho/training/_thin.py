"""The module under which pickles of format 2 name the thin layers' classes."""

from torchortho._model.thin import Factored, Factoring, Projection, ThinEmbedding, ThinLayer

__all__ = ["Factored", "Factoring", "Projection", "ThinEmbedding", "ThinLayer"]
