"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) for the studies.

The four files are at https://github.com/zalandoresearch/fashion-mnist. Debian's package
dataset-fashion-mnist puts them in the default folder.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

FOLDER = Path("/usr/share/datasets/fashion-mnist")
FILES = {
    part: (f"{prefix}-images-idx3-ubyte.gz", f"{prefix}-labels-idx1-ubyte.gz")
    for part, prefix in [("train", "train"), ("test", "t10k")]
}

Data = tuple[Tensor, Tensor]


def read(folder: Path | None, part: str) -> Data:
    """Return the images of "train" or "test", as (n, 1, 28, 28) in [0, 1], and their labels.

    With no folder, the digits that come with scikit-learn stand in for them.
    """
    if folder is None:
        digits = load_digits()
        rows = slice(300, None) if part == "train" else slice(300)
        images = torch.tensor(digits.images[rows, None], dtype=torch.float32) / 16
        return nn.functional.interpolate(images, 28), torch.tensor(digits.target[rows])
    pixels, labels = (
        torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8))
        for name in FILES[part]
    )
    return pixels[16:].view(-1, 1, 28, 28) / 255, labels[8:].long()


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add the options that the studies on these images share, and read the command line."""
    parser.add_argument("--data", type=Path, help=f"the images' folder (default: {FOLDER})")
    parser.add_argument("--jobs", type=int, default=2, help="processes (default: 2)")
    parser.add_argument("--quick", action="store_true", help="few steps, no tuning and no data")
    options = parser.parse_args()
    options.data = options.data or (None if options.quick else FOLDER)
    names = [name for pair in FILES.values() for name in pair]
    if options.data and not all((options.data / name).exists() for name in names):
        parser.error(f"{options.data} must hold {', '.join(names)}; see fashion_mnist.py")
    return options
