"""Train a small network on handwritten digits with each family of penalties, and compare."""

import argparse
import importlib.util
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import tqdm

from torchortho import DisjointSupport, Orthogonality, Penalty, Regularizer, TraceNorm
from torchortho._core.text import table
from torchortho.optim import ProxAdam

#: Each run's penalty on the middle layer, and its alpha.
RUNS: dict[str, tuple[Penalty | None, float]] = {
    "no penalty": (None, 0.0),
    "orthogonal": (Orthogonality(gamma=0), 0.01),
    "disjoint": (DisjointSupport(gamma=0.1), 0.3),
    "low rank": (TraceNorm(), 0.01),
}


def _train(name: str, steps: int, device: torch.device) -> tuple[float, nn.Linear]:
    """Return a trained network's test accuracy, and its middle layer."""
    X, y = load_digits(return_X_y=True)
    parts = train_test_split((X / 16).astype("f"), y, test_size=0.3, random_state=0, stratify=y)
    X, X_test, y, y_test = (torch.as_tensor(part, device=device) for part in parts)
    penalty, alpha = RUNS[name]
    torch.manual_seed(0)
    first, middle, last = nn.Linear(64, 128), nn.Linear(128, 64), nn.Linear(64, 10)
    model = nn.Sequential(first, nn.ReLU(), middle, nn.ReLU(), last).to(device)
    rest = [parameter for parameter in model.parameters() if parameter is not middle.weight]
    optimizer = ProxAdam([middle.weight], lr=0.01, penalty=penalty, alpha=alpha)
    optimizer.add_param_group({"params": rest, "penalty": None})
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in tqdm(range(steps), desc=f"{name:>10}", ncols=80):
        batch = torch.randint(len(X), (128,), device=device)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X[batch]), y[batch]).backward()
        optimizer.step()
        schedule.step()
    return (model(X_test).argmax(1) == y_test).float().mean().item(), middle


def _row(name: str, accuracy: float, layer: nn.Linear) -> list[str]:
    (found,) = Regularizer(layer, Orthogonality(), alpha=0.0).report()
    shared = ((layer.weight != 0).sum(0) > 1).float().mean()  # inputs that several units read
    cosine, rank = found["max_cosine"], found["rank"]
    return [name, f"{accuracy:.1%}", f"{cosine:.2g}", str(rank), f"{shared:.0%}"]


def _draw(outcomes: dict[str, tuple[float, nn.Linear]], path: Path) -> None:
    from matplotlib.figure import Figure

    from torchortho import plot

    figure = Figure(figsize=(9, 7.5), layout="constrained")
    axes = dict(zip(outcomes, figure.subplots(2, 2).flat, strict=True))
    weights = {name: layer.weight for name, (_, layer) in outcomes.items()}
    for name in ("no penalty", "orthogonal"):
        plot.gram(weights[name], ax=axes[name])
    plot.support(weights["disjoint"], ax=axes["disjoint"])
    plot.spectrum({n: weights[n] for n in ("no penalty", "low rank")}, ax=axes["low rank"])
    for name, (accuracy, _) in outcomes.items():
        axes[name].set_title(f"{name}: {accuracy:.1%} of test digits right")
    figure.savefig(path, dpi=90)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torchortho", description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="steps per run (default: 500)")
    parser.add_argument("--device", help="where to train (default: cuda if present, else cpu)")
    png = "torchortho-demo.png"
    parser.add_argument("--output", type=Path, default=png, help=f"the figure (default: {png})")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error(f"--steps must be at least 1; got {options.steps}")
    if options.output.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error(f"--output must end in .png, .pdf or .svg; got {options.output}")
    if not options.output.parent.is_dir():
        parser.error(f"--output is in {options.output.parent}, which is not a folder")
    try:
        device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        parser.error(f"--device {options.device} is not usable: {str(error).splitlines()[0]}")

    print(f"A 64-128-64-10 network on digits, on {device}. Each penalty acts on the middle layer.")
    outcomes = {name: _train(name, options.steps, device) for name in RUNS}
    header = ["", "test accuracy", "largest cosine", "rank", "shared inputs"]
    print(f"\n{table([header, *(_row(name, *outcomes[name]) for name in RUNS)])}\n")
    if importlib.util.find_spec("matplotlib") is None:
        print("No figure was saved; install matplotlib to get one.")
    else:
        _draw(outcomes, options.output)
        print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
