"""The training runs whose checkpoints are stored, and what is observed after resuming them.

As in cases.py, add runs, and never rename or change one.
"""

from functools import partial

import pytest
import torch
from torch import nn

from tests.stored.cases import filled, values
from torchortho import (
    DisjointSupport,
    KSupportNorm,
    Orthogonality,
    Regularizer,
    TraceNorm,
    constraints,
    optim,
)
from torchortho.training import LoRARegularizer
from torchortho.training._callbacks import keys as _keys
from torchortho.training._regularizer import run_of


def network(dtype):
    """Two weights that form a batch, and one with more rows than columns."""
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(4, 3), nn.Linear(2, 3)).to(dtype)
    for index, parameter in enumerate(model.parameters()):
        parameter.data.copy_(values(*parameter.shape, phase=index))
    return model


def optimizer_run(kind, dtype=torch.float64, **options):
    model = network(dtype)
    groups = [{"params": [model[0].weight, model[1].weight]}]
    groups.append({"params": [model[2].weight], "layout": "linear.T"})
    if "lr" in options:
        groups.append({"params": [layer.bias for layer in model], "penalty": None})
    return {"model": model, "optimizer": kind(groups, **options)}


def regularizer_run(mode, penalty, dtype=torch.float64, every=1, alpha=0.2):
    model = network(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    regularizer = Regularizer(model, penalty, alpha=alpha, layout="wide")
    regularizer.attach(optimizer, mode, every=every)
    # The optimizer is torch's own and has no state.
    return {"model": model, "optimizer": optimizer, "regularizer": regularizer}


def layers_run():
    """The state is saved as rows, so this pins how each kind of layer is read."""
    convolutions = [kind(2, 4, 2, groups=2) for kind in (nn.Conv1d, nn.ConvTranspose1d)]
    model = nn.ModuleList([*convolutions, nn.MultiheadAttention(3, 1)]).double()
    for index, parameter in enumerate(model.parameters()):
        parameter.data.copy_(values(*parameter.shape, phase=index))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    regularizer = Regularizer(model, KSupportNorm(1), alpha=0.8)
    regularizer.attach(optimizer, "prox")
    return {"model": model, "optimizer": optimizer, "regularizer": regularizer}


def attached(regularizer, model, mode, **options):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    regularizer.attach(optimizer, mode, **options)
    return {"model": model, "optimizer": optimizer, "regularizer": regularizer}


def ramp_run():
    """It is saved between two proxes and within its ramp, and has a reference."""
    model = network(torch.float64)
    regularizer = Regularizer(model, constraints.Rank(1), reference="initial")
    return attached(regularizer, model, "prox", every=2, ramp=8)


def blocks_run():
    model = filled(nn.Linear(3, 4).double())
    regularizer = Regularizer(model, DisjointSupport(gamma=0.1), alpha=0.2, layout="blocks:2")
    return attached(regularizer, model, "prox")


def tracked_run():
    """The weight is large enough for the state to hold a basis of its leading singular vectors."""
    model = filled(nn.Linear(64, 64, bias=False).double())
    return attached(Regularizer(model, constraints.Rank(4)), model, "prox")


def lora_run(mode, penalty, dtype=torch.float64, **options):
    peft, model = pytest.importorskip("peft"), nn.Sequential(nn.Linear(4, 3))
    for name in ("first", "second"):
        vars(model).pop("peft_config", None)  # PEFT would warn of a second adapter.
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["0"]), model, name)
    filled(model.to(dtype))
    regularizer = LoRARegularizer(model, penalty, alpha=warm_up, adapter="second", **options)
    return attached(regularizer, model, mode)


def warm_up(step):
    return 0.05 * (1 + step)


ADAM = {"lr": 0.05, "alpha": 0.2, "amsgrad": True}
#: For each checkpoint, the function that builds the parts of its run.
RUNS = {
    "ProxAdam": partial(optimizer_run, optim.ProxAdam, penalty=Orthogonality(gamma=0), **ADAM),
    "ProxAdam-bfloat16": partial(
        optimizer_run, optim.ProxAdam, torch.bfloat16, penalty=KSupportNorm(1), **ADAM
    ),
    "ProxSGD": partial(
        optimizer_run, optim.ProxSGD, lr=0.1, momentum=0.9, penalty=TraceNorm(), alpha=0.2
    ),
    "Subgradient": partial(
        optimizer_run, optim.Subgradient, lr=0.1, penalty=TraceNorm(), alpha=0.2
    ),
    "ProjectedSubgradient": partial(
        optimizer_run, optim.ProjectedSubgradient, lr=0.1, penalty=DisjointSupport(), alpha=0.2
    ),
    "RDA": partial(optimizer_run, optim.RDA, penalty=Orthogonality(gamma=4), alpha=1.0),
    "FrankWolfe": partial(optimizer_run, optim.FrankWolfe, norm=KSupportNorm(2), radius=1.0),
    "Regularizer-grad": partial(regularizer_run, "grad", TraceNorm(), every=2, alpha=warm_up),
    "Regularizer-prox": partial(regularizer_run, "prox", TraceNorm(), every=2),
    "Regularizer-prox-warm": partial(regularizer_run, "prox", Orthogonality(gamma=0)),
    "Regularizer-prox-cycle": partial(regularizer_run, "prox", Orthogonality(gamma=0), every=2),
    "Regularizer-constraint": partial(regularizer_run, "prox", constraints.Orthonormal()),
    "Regularizer-sum": partial(
        regularizer_run, "prox", constraints.SpectralBound(1.5) + 0.5 * KSupportNorm(1), every=2
    ),
    "ProxSGD-sum": partial(
        optimizer_run, optim.ProxSGD, lr=0.1, penalty=TraceNorm() + KSupportNorm(1), alpha=0.1
    ),
    "Regularizer-layers": layers_run,
    "Regularizer-decoupled": partial(regularizer_run, "decoupled", KSupportNorm(1), torch.bfloat16),
    "Regularizer-ramp": ramp_run,
    "Regularizer-tracked": tracked_run,
    "Regularizer-blocks": blocks_run,
    "LoRARegularizer-grad": partial(lora_run, "grad", Orthogonality()),
    "LoRARegularizer-decoupled": partial(
        lora_run, "decoupled", TraceNorm(), torch.bfloat16, reference="initial"
    ),
}


def train(parts, steps):
    """Pull each parameter towards a fixed target."""
    parameters = [p for group in parts["optimizer"].param_groups for p in group["params"]]

    def closure():
        differences = [p - values(*p.shape, phase=0.5).to(p.dtype) for p in parameters]
        for parameter, difference in zip(parameters, differences, strict=True):
            parameter.grad = difference.detach()
        return sum(d.detach().double().square().sum() / 2 for d in differences)

    for _ in range(steps):
        parts["optimizer"].step(closure)


def checkpoint(name):
    """Return the states of a run that is three steps in."""
    parts = RUNS[name]()
    train(parts, 3)
    if "regularizer" in parts:
        del parts["optimizer"]
    return {key: part.state_dict() for key, part in parts.items()}


def observe_run(parts, saved):
    """Load what was saved, and take three more steps."""
    for key, state in saved.items():
        parts[key].load_state_dict(state)
    train(parts, 3)
    seen = dict(parts["model"].state_dict())
    if regularizer := parts.get("regularizer"):
        seen["callback key"] = _keys.keys(
            regularizer.penalty, "prox", run_of(regularizer).selection.current()
        )[0]
    for method in ("gap", "lower_bound"):
        if hasattr(parts["optimizer"], method):
            seen[method] = getattr(parts["optimizer"], method)()
    return seen
