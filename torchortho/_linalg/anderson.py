"""Type-II Anderson acceleration (Walker and Ni, 2011)."""

import math

import numpy as np
import torch
from torch import Tensor


class Anderson:
    """Extrapolate a fixed-point iteration from its last few steps, to the least residual."""

    def __init__(self, like: Tensor, memory: int) -> None:
        self.images = like.new_zeros(memory, like.numel())
        self.residuals = like.new_zeros(memory, like.numel())
        self.gram, self.count = np.zeros((memory, memory)), 0

    def next(self, image: Tensor, residual: Tensor) -> Tensor:
        slot, self.count = self.count % len(self.gram), self.count + 1
        size = min(self.count, len(self.gram))
        self.images[slot], self.residuals[slot] = image.flatten(), residual.flatten()
        products = (self.residuals[:size] @ self.residuals[slot]).tolist()
        self.gram[slot, :size] = self.gram[:size, slot] = products
        gram = self.gram[:size, :size]
        if size == 1 or not 0 < gram.diagonal().min() < math.inf:
            return image
        weights = np.linalg.solve(gram + 1e-9 * np.diag(gram.diagonal()), np.ones(size))
        mixture = torch.from_numpy(weights / weights.sum()).to(image)
        return (mixture @ self.images[:size]).view_as(image)
