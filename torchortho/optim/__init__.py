"""Optimizers for loss(W) + alpha·penalty(W). The backward pass supplies the loss's gradient."""

from torchortho.optim._frank_wolfe import FrankWolfe
from torchortho.optim._proximal import ProxAdam, ProxSGD
from torchortho.optim._rda import RDA
from torchortho.optim._subgradient import ProjectedSubgradient, Subgradient

__all__ = ["RDA", "FrankWolfe", "ProjectedSubgradient", "ProxAdam", "ProxSGD", "Subgradient"]
