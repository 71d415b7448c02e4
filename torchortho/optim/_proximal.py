"""SGD and Adam with an exact proximal step."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from torchortho._core import checks
from torchortho._core.layouts import LayoutName, as_matrix, from_matrix
from torchortho._prox_step.checks import ZeroWatch, check_prox
from torchortho._prox_step.state import Shape, prox_shapes
from torchortho._prox_step.step import Entries, ProxStep
from torchortho.optim._base import Closure, Group, PenalizedOptimizer
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import settings_of, traits_of

_PROX = "prox."  # Marks the entries of a parameter's state that belong to its `ProxStep`.
# Entries that only let `finish` skip a needless prox. They stay out of the saved state, since
# distributed checkpointing would demand them of format 1's states too.
_UNSAVED = ("size", "unsettled")


class _Proximal(PenalizedOptimizer):
    """One of torch's update rules, wrapped in a `ProxStep` for each penalised parameter."""

    def _update(
        self, group: Group, weights: list[Tensor], gradients: list[Tensor], states: list[dict]
    ) -> None:
        raise NotImplementedError

    def _check_rows(self, group: Group, rows: Tensor) -> None:
        check_prox(group["penalty"], rows, f"A parameter of shape {tuple(rows.shape)}")

    def _check_settings(self, group: Group) -> None:
        free = group["alpha"] is None and _constrains(group["penalty"])
        super()._check_settings({**group, "alpha": 1.0} if free else group)

    @functools.cached_property
    def _zeros(self) -> ZeroWatch:
        return ZeroWatch()

    @functools.cached_property
    def _prepared(self) -> dict[Tensor, tuple[list[Any], ProxStep, Entries]]:
        """For each parameter: the settings that its step was made for, and its unsaved entries."""
        return {}

    def _shapes(self, group: Group, param: Tensor) -> dict[str, Shape]:
        shapes = super()._shapes(group, param)
        if group["penalty"] is not None:
            rows = tuple(as_matrix(param.detach(), group["layout"]).shape)
            shapes |= {_PROX + k: v for k, v in prox_shapes(group["penalty"], rows).items()}
        return shapes

    def _forget(self, state: dict[str, Any]) -> None:
        for key in [key for key in state if key.startswith(_PROX)]:
            del state[key]

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        """Take one step on the loss's gradient, and return the closure's loss if there is one."""
        loss, active = self._begin(closure)
        for group, params in active:
            if group["penalty"] is not None:
                for param in params:
                    self._penalized_step(group, param)
            elif params:
                weights, gradients = map(list, zip(*map(self._read, params), strict=True))
                self._update(group, weights, gradients, [self.state[param] for param in params])
                for param, weight in zip(params, weights, strict=True):
                    self._write(param, weight)
        return loss

    @torch.inference_mode(False)  # The state must stay fit for the steps that may follow.
    @torch.no_grad()
    def finish(self) -> None:
        """Make the structure exact to rounding. Training may go on; a second call changes nothing.

        A step leaves orthogonal and orthonormal rows within about 1e-6, and all else exact.
        """
        for group, _ in self._begin(None)[1]:
            for param in group["params"] if group["penalty"] is not None else []:
                if (_constrains(group["penalty"]) and param.requires_grad) or self.state.get(param):
                    self._penalized_step(group, param, final=True)

    def _penalized_step(self, group: Group, param: Tensor, final: bool = False) -> None:
        penalty, layout, lr = group["penalty"], group["layout"], group["lr"]
        weight, state = self._master(param), self.state[param]
        rows = as_matrix(weight, layout)
        settings = [penalty, *settings_of(penalty)]
        made_for, step, unsaved = self._prepared.get(param, ([], None, {}))
        if step is None or step.shape != rows.shape or [*map(id, made_for)] != [*map(id, settings)]:
            step, unsaved = ProxStep(penalty, rows.shape), {}
        alpha = 1.0 if step.constrains else float(group["alpha"])
        lr = lr.to(weight.device).reshape(()) if isinstance(lr, Tensor) else lr
        own = {k.removeprefix(_PROX): v for k, v in state.items() if k.startswith(_PROX)}
        own = {**own, **{k: v.to(weight.device) for k, v in unsaved.items()}} if alpha else {}
        if final and own and not (unsaved or step.multipliers):
            own["size"] = step.length(rows)  # A loaded state is from a step, which left W exact.
        name = [f"a parameter of shape {tuple(param.shape)}"]
        closes = alpha and (not final or step.is_pending(own, rows))
        if closes and not step.is_started(own):
            step.start(own, rows, alpha, lr)
            self._zeros.see(name, step.length(rows), key=param)
        if not final:
            gradient = self._gradient(param)
            if alpha:
                pull = from_matrix(own["subgradient"], weight.shape, layout)
                gradient = gradient.add(pull, alpha=alpha)
                step.open(own, rows.clone(), step.length(as_matrix(gradient, layout)))
            self._update(group, [weight], [gradient], [state])
        if closes:
            rows = step.close(own, as_matrix(weight, layout), alpha, lr, final=final)
            weight.copy_(from_matrix(rows, weight.shape, layout))
        self._write(param, weight)
        self._forget(state)
        unsaved = {key: own.pop(key) for key in _UNSAVED if key in own}
        state.update({_PROX + key: value for key, value in own.items()})
        self._prepared[param] = settings, step, unsaved
        # Looking waits for the device, so on a GPU it is done in one step of 32.
        looks = final or weight.is_cpu or step.closes % 32 == 0
        if looks and "size" in unsaved and param.numel() > 1:  # One number may be passing 0.
            self._zeros.see(name, unsaved["size"], final, key=param)


def _constrains(penalty: object) -> bool:
    return isinstance(penalty, Penalty) and traits_of(penalty).is_constraint


class ProxSGD(_Proximal):
    """SGD followed by a prox, which gives exact zeros, rank or orthogonality.

    Each prox leaves a subgradient of the penalty, which is added to the next gradient. So the
    objective stays ``loss + alpha·penalty`` under momentum, as it would not with a plain prox.

    Args:
        params: Parameters or groups of them, as for any optimizer of torch.
        lr: The learning rate.
        penalty: A constraint, or any penalty with a ``prox``. A group with None follows
            ``torch.optim.SGD`` exactly.
        alpha: The penalty's strength. A constraint needs none.
        layout: How a parameter becomes rows, as in ``as_matrix``. More than two axes need one.
        momentum: As in torch.
        dampening: As in torch.
        weight_decay: As in torch.
        nesterov: As in torch.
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
        defaults = {
            "lr": lr,
            "penalty": penalty,
            "alpha": alpha,
            "layout": layout,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, defaults)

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

    Each prox leaves a subgradient of the penalty, which is added to the next gradient. So the
    objective stays ``loss + alpha·penalty`` under Adam's scaling, as it would not with a plain
    prox.

    Args:
        params: Parameters or groups of them, as for any optimizer of torch.
        lr: The learning rate.
        penalty: A constraint, or any penalty with a ``prox``. A group with None follows
            ``torch.optim.Adam`` exactly.
        alpha: The penalty's strength. A constraint needs none.
        layout: How a parameter becomes rows, as in ``as_matrix``. More than two axes need one.
        betas: As in torch.
        eps: As in torch.
        weight_decay: As in torch.
        amsgrad: As in torch.
        decoupled_weight_decay: As in torch, where it makes AdamW.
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
        defaults = {
            "lr": lr,
            "penalty": penalty,
            "alpha": alpha,
            "layout": layout,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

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
