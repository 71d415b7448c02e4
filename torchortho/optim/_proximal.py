"""SGD and Adam with an exact proximal step."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from torchortho._core import checks
from torchortho._core.layouts import Layout, LayoutName, as_matrix
from torchortho._core.numerics import certainly
from torchortho._prox_step.checks import check_prox
from torchortho._prox_step.driver import Driver, Target
from torchortho._prox_step.finish import finish_together
from torchortho._prox_step.state import ProxState, Shape, in_turn, prox_shapes
from torchortho._prox_step.step import ProxStep
from torchortho.optim._base import Closure, Group, PenalizedOptimizer
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import parts_of, traits_of

_PROX = "prox"  # Begins the keys of a parameter's state that belong to a `ProxStep`.
# Distributed checkpointing demands of a checkpoint every key and shape that a new optimizer has. So
# the entries that earlier formats lack, or whose shape varies, are saved as one tuple, and only
# once the parameter has moved. Without them a run resumes towards the same optimum.
_PACKED = ("size", "unsettled", "peak", "warm_start.basis")


class _Parameter(Target):
    """A parameter under one part of a penalty, for one step. ``weight`` may be its master."""

    def __init__(self, group: Group, param: Tensor, weight: Tensor, part: Penalty) -> None:
        self.parameters, self.weight, self.source = [param], weight, id(param)
        self.layout, self.device, lr = Layout.parse(group["layout"]), weight.device, group["lr"]
        self.step = ProxStep(traits_of(part), tuple(self.rows().shape))
        self.lr = lr.to(weight.device).reshape(()) if isinstance(lr, Tensor) else lr
        self.names = {param: f"a parameter of shape {tuple(param.shape)}"}
        self.gradient: Tensor | None = None
        #: What the keys of its state begin with.
        self.prefix = ""

    def rows(self) -> Tensor:
        return self.layout.rows(self.weight)

    def gradient_length(self, scale: float) -> Tensor:
        assert self.gradient is not None
        return self.step.length(self.layout.rows(self.gradient))

    def write(self, rows: Tensor) -> None:
        self.weight.copy_(self.layout.stored(rows, self.weight.shape))


class _Proximal(PenalizedOptimizer):
    """One of torch's update rules, wrapped in a `ProxStep` for each penalised parameter."""

    def _update(
        self, group: Group, weights: list[Tensor], gradients: list[Tensor], states: list[dict]
    ) -> None:
        raise NotImplementedError

    def _check_rows(self, group: Group, rows: Tensor) -> None:
        name = f"A parameter of shape {tuple(rows.shape)}"
        for _, part in parts_of(group["penalty"]):
            check_prox(part, rows, name, group["layout"] is not None)

    def _check_settings(self, group: Group) -> None:
        free = group["alpha"] is None and _constrains(group["penalty"])
        super()._check_settings({**group, "alpha": 1.0} if free else group)

    @functools.cached_property
    def _driver(self) -> Driver:
        return Driver()

    def _shapes(self, group: Group, param: Tensor) -> dict[str, Shape]:
        shapes = super()._shapes(group, param)
        for suffix, _, part in [] if group["penalty"] is None else in_turn(group["penalty"]):
            rows = tuple(as_matrix(param.detach(), group["layout"]).shape)
            own = prox_shapes(traits_of(part), rows)
            shapes |= {f"{_PROX}{suffix}.{key}": shape for key, shape in own.items()}
        return shapes

    def _forget(self, state: dict[str, Any]) -> None:
        for key in [key for key in state if key.startswith(_PROX)]:
            del state[key]

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        """Take one step on the loss's gradient, and return the closure's loss if there is one."""
        loss, active = self._begin(closure)
        penalised = []
        for group, params in active:
            plain = []
            for param in params:
                if targets := self._targets(group, param):
                    self._pulled_update(group, targets)
                    penalised.append(targets)
                else:
                    self._forget(self.state[param])
                    plain.append(param)
            if plain:
                weights, gradients = map(list, zip(*map(self._read, plain), strict=True))
                self._update(group, weights, gradients, [self.state[param] for param in plain])
                for param, weight in zip(plain, weights, strict=True):
                    self._write(param, weight)
        for turn in itertools.zip_longest(*penalised):
            self._driver.close([target for target in turn if target])
        for targets in penalised:
            self._keep(targets)
        return loss

    def _targets(self, group: Group, param: Tensor) -> list[_Parameter]:
        """Return a target for each part of the group's penalty whose alpha is not 0."""
        targets: list[_Parameter] = []
        for suffix, weight, part in [] if group["penalty"] is None else in_turn(group["penalty"]):
            if alpha := 1.0 if _constrains(part) else weight * float(group["alpha"]):
                master = targets[0].weight if targets else self._master(param)
                target = _Parameter(group, param, master, part)
                target.alpha, target.prefix = alpha, f"{_PROX}{suffix}."
                target.state = ProxState.of(self.state[param], target.prefix)
                targets.append(target)
        return targets

    def _pulled_update(self, group: Group, targets: list[_Parameter]) -> None:
        """Open a cycle, and take torch's step on the gradient with the subgradients added."""
        param = targets[0].parameters[0]
        self._driver.start(targets)
        gradient = self._gradient(param)
        for target in targets:
            target.gradient = gradient
            pull = target.layout.stored(self._driver.pull(target), param.shape)
            gradient = gradient.add(pull, alpha=target.alpha)
        for target in targets:
            target.gradient = gradient
            self._driver.observe(target)
            target.gradient = None
        self._update(group, [targets[0].weight], [gradient], [self.state[param]])

    def _keep(self, targets: list[_Parameter]) -> None:
        param = targets[0].parameters[0]
        self._write(param, targets[0].weight)
        self._forget(self.state[param])
        for target in targets:
            self.state[param].update(target.state.entries(target.prefix))

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        return {**saved, "state": {index: _packed(own) for index, own in saved["state"].items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = {index: _unpacked(own) for index, own in state_dict["state"].items()}
        super().load_state_dict({**state_dict, "state": state})

    @torch.inference_mode(False)  # The state must stay fit for the steps that may follow.
    @torch.no_grad()
    def finish(self) -> None:
        """Make the structure exact to rounding. Training may go on; a second call changes nothing.

        A step leaves orthogonal rows within about 1e-6, and a spectral bound within 1%.
        """
        for group, _ in self._begin(None)[1]:
            for param in group["params"]:
                if targets := [
                    one
                    for one in self._targets(group, param)
                    if one.state.subgradient is not None
                    or (one.step.constrains and param.requires_grad)
                ]:
                    finish_together(self._driver, targets)
                    self._keep(targets)


def _packed(state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    for prefix in [key.removesuffix("size") for key in state if key.endswith(".size")]:
        pack = tuple(state.pop(prefix + key, None) for key in _PACKED)
        if not certainly(state[prefix + "window"] == 0):
            state[prefix + "packed"] = pack
    return state


def _unpacked(state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    for prefix in [key.removesuffix("packed") for key in state if key.endswith(".packed")]:
        pack = zip(_PACKED, state.pop(prefix + "packed"), strict=True)
        state |= {prefix + key: value for key, value in pack if value is not None}
    return state


def _constrains(penalty: object) -> bool:
    return isinstance(penalty, Penalty) and traits_of(penalty).is_constraint


class ProxSGD(_Proximal):
    """SGD followed by a prox, which gives exact zeros, rank or orthogonality.

    Each prox leaves a subgradient of the penalty, which is added to the next gradient. So the
    objective stays ``loss + alpha·penalty`` under momentum, as it would not with a plain prox.
    ``momentum``, ``dampening``, ``weight_decay`` and ``nesterov`` are as in torch.

    Args:
        params: Parameters or groups of them, as for any optimizer of torch.
        lr: The learning rate.
        penalty: A constraint, any penalty with a ``prox``, or a sum of those. A group with None
            follows ``torch.optim.SGD`` exactly.
        alpha: The penalty's strength. A constraint needs none.
        layout: How a parameter becomes rows, as in ``as_matrix``. More than two axes need one.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        penalty: Penalty | None = None,
        alpha: float | None = None,
        layout: LayoutName = None,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        shared = {"lr": lr, "penalty": penalty, "alpha": alpha, "layout": layout}
        own = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, {**shared, **own, "weight_decay": weight_decay})

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        for name in ("momentum", "dampening", "weight_decay"):
            checks.number(name, group[name])
        nesterov = checks.flag("nesterov", group["nesterov"])
        if nesterov and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError(
                "nesterov=True needs a momentum above 0 and dampening=0; got "
                f"momentum={group['momentum']} and dampening={group['dampening']}."
            )

    def _update(
        self, group: Group, weights: list[Tensor], gradients: list[Tensor], states: list[dict]
    ) -> None:
        buffers = [state.get("momentum_buffer") for state in states]
        if group["nesterov"]:
            # torch's multi-tensor path adds the momentum into the gradients that it is given.
            gradients = [gradient.clone() for gradient in gradients]
        names = ("lr", "momentum", "dampening", "weight_decay", "nesterov")
        sgd(weights, gradients, buffers, maximize=False, **{name: group[name] for name in names})
        if group["momentum"] != 0:
            for state, buffer in zip(states, buffers, strict=True):
                state["momentum_buffer"] = buffer


class ProxAdam(_Proximal):
    """Adam followed by a prox, which gives exact zeros, rank or orthogonality.

    The objective stays ``loss + alpha·penalty`` under Adam's scaling, by the method of ``ProxSGD``.
    ``penalty``, ``alpha`` and ``layout`` are as there, and the other arguments as in
    ``torch.optim.Adam``, which a group with no penalty follows exactly.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        penalty: Penalty | None = None,
        alpha: float | None = None,
        layout: LayoutName = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        shared = {"lr": lr, "penalty": penalty, "alpha": alpha, "layout": layout}
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, shared | decay | {"betas": betas, "eps": eps, "amsgrad": amsgrad})

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        betas = group["betas"]
        is_pair = isinstance(betas, (tuple, list)) and len(betas) == 2
        if not is_pair or max(checks.number("Each of betas", beta) for beta in betas) >= 1:
            raise ValueError(f"betas must be two numbers in [0, 1); got {betas!r}.")
        for name in ("eps", "weight_decay"):
            checks.number(name, group[name])
        for name in ("amsgrad", "decoupled_weight_decay"):
            checks.flag(name, group[name])

    def _update(
        self, group: Group, weights: list[Tensor], gradients: list[Tensor], states: list[dict]
    ) -> None:
        moments = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * group["amsgrad"]
        for weight, state in zip(weights, states, strict=True):
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state.update({name: torch.zeros_like(weight) for name in moments if name not in state})
        names = ("eps", "weight_decay", "amsgrad", "decoupled_weight_decay")
        adam(
            weights,
            gradients,
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states if group["amsgrad"]],
            [state["step"] for state in states],
            has_complex=any(weight.is_complex() for weight in weights),
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            maximize=False,
            **{name: group[name] for name in names},
        )
