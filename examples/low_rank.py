"""Train a network to exact low rank, and compress it with no change in its output.

The network is a 64-128-128-10 perceptron, and the data are the 1,797 handwritten digits that come
with scikit-learn (Alpaydin and Kaynak, UCI). The baseline is weight decay: as it stands, cut by
the SVD to the same ranks, and cut and then trained further. Each of these picks its own strength
on validation data.

    python low_rank.py [--plot spectra.png] [--quick]
"""

import argparse
import copy
import statistics
from collections.abc import Sequence

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import torchortho
from torchortho.training import factorize

WIDTH, BATCH, LR = 128, 128, 1e-2
HIDDEN = (0, 2)
ALPHAS = (1e-3, 3e-3, 1e-2, 3e-2)
DECAYS = (0.0, 0.1, 0.3, 1.0)
#: The validation accuracy, in points, that may be given up for a smaller network.
SLACK = 1.0

Data = tuple[Tensor, Tensor]


def split(seed: int) -> list[Data]:
    """Return training, validation and test digits: 50%, 20% and 30%."""
    X, y = map(torch.as_tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    parts = order.tensor_split([len(y) * 5 // 10, len(y) * 7 // 10])
    return [(X[part].float() / 8 - 1, y[part]) for part in parts]


def network(seed: int) -> nn.Sequential:
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10)
    )


def train(
    model: nn.Sequential, data: Data, steps: int, *, alpha: float = 0.0, decay: float = 0.0
) -> nn.Sequential:
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=decay)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    if alpha:
        hidden = [str(index) for index in HIDDEN]
        reg = torchortho.Regularizer(model, torchortho.TraceNorm(), hidden, alpha=alpha)
        reg.attach(optimizer, mode="prox", every=10)
    X, y = data
    for batch in torch.randint(len(y), (steps, BATCH)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X[batch]), y[batch]).backward()
        optimizer.step()
        schedule.step()
    return model


def compress(model: nn.Sequential, ranks: Sequence[int | None] = (None, None)) -> nn.Sequential:
    model = copy.deepcopy(model)
    for index, rank in zip(HIDDEN, ranks, strict=True):
        model[index] = factorize(model[index], rank=rank)
    return model


@torch.no_grad()
def accuracy(model: nn.Module, data: Data) -> float:
    return 100 * (model(data[0]).argmax(1) == data[1]).float().mean().item()


def size(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters())


def experiment(
    seed: int, steps: int, alphas: Sequence[float], plot: str | None
) -> dict[str, tuple[float, int]]:
    """Return each method's test accuracy and number of parameters, on one split."""
    training, validation, test = split(seed)

    def best(models: dict[float, nn.Sequential]) -> float:
        return max(models, key=lambda strength: accuracy(models[strength], validation))

    low = {alpha: train(network(seed), training, steps, alpha=alpha) for alpha in alphas}
    needed = accuracy(low[best(low)], validation) - SLACK
    alpha = max(alpha for alpha in alphas if accuracy(low[alpha], validation) >= needed)
    small = compress(low[alpha])
    ranks = [small[index][0].out_features for index in HIDDEN]
    with torch.no_grad():
        change = (small(test[0]) - low[alpha](test[0])).abs().max().item()

    dense = {decay: train(network(seed), training, steps, decay=decay) for decay in DECAYS}
    cut = {decay: compress(model, ranks) for decay, model in dense.items()}
    tuned = {d: train(copy.deepcopy(model), training, steps, decay=d) for d, model in cut.items()}
    print(
        f"split {seed}: alpha {alpha:g} gives ranks {ranks}, and compression moves a logit by at "
        f"most {change:.0e}; decays {best(dense):g}, {best(cut):g}, {best(tuned):g}",
        flush=True,
    )
    if plot:
        layers = {"trace norm": low[alpha][2].weight, "weight decay": dense[best(dense)][2].weight}
        torchortho.plot.spectrum(layers, log=True).figure.savefig(plot)
    models = {
        "trace norm by prox, factorized": small,
        "weight decay": dense[best(dense)],
        "weight decay, cut to the same ranks": cut[best(cut)],
        "weight decay, cut, trained as long again": tuned[best(tuned)],
    }
    return {method: (accuracy(model, test), size(model)) for method, model in models.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", help="a file for the first split's spectra")
    parser.add_argument("--quick", action="store_true", help="two splits, and few steps")
    options = parser.parse_args(arguments)
    splits, steps, alphas = (2, 100, ALPHAS[-2:]) if options.quick else (3, 400, ALPHAS)
    runs = [
        experiment(seed, steps, alphas, None if seed else options.plot) for seed in range(splits)
    ]
    print(f"Test accuracy in %, mean ± deviation of {splits} splits")
    for method in runs[0]:
        scores, sizes = zip(*(run[method] for run in runs), strict=True)
        score = f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"
        print(f"{method:42}{score:>12}{sum(sizes) // splits:8,} parameters")


if __name__ == "__main__":
    main()
