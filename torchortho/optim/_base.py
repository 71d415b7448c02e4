"""Parameter groups, float32 masters and saved state, shared by all the optimizers."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchortho._core import checks, storage
from torchortho._core.capture import refuse_capture
from torchortho._core.layouts import Layout, as_matrix
from torchortho._core.numerics import working
from torchortho._core.warn import warn_caller
from torchortho._prox_step.checks import check_fixed, check_gradient
from torchortho._prox_step.state import Shape, adapted, check_entries
from torchortho.penalties._base import check_penalty
from torchortho.penalties._traits import traits_of

Group = dict[str, Any]
Closure = Callable[[], Any] | None

_LIKE_PARAM = (
    *("master", "momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
    *("slope", "bound"),
)


class PenalizedOptimizer(torch.optim.Optimizer):
    """An optimizer whose groups hold a penalty object, which its saved state leaves out."""

    _object = "penalty"  # The group's key for that object.

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        # By group index, the penalty and the layout that were last checked.
        self._accepted: dict[int, tuple[object, object]] = {}
        super().__init__(params, defaults)
        # A NumPy number in a saved group would not load with weights_only=True.
        self.defaults.update({key: _no_numpy(value) for key, value in defaults.items()})
        groups = self.param_groups
        if any(g.get("alpha") for g in groups) and all(g[self._object] is None for g in groups):
            warn_caller(
                "alpha has no effect, because no parameter group has a penalty. Pass penalty=, or "
                "give a group the key 'penalty'."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._accept_groups()

    def _accept_groups(self) -> None:
        self._accepted = {
            index: (group.get(self._object), group["layout"])
            for index, group in enumerate(self.param_groups)
        }

    def _follow_changes(self, index: int, group: Group) -> None:
        """Check a penalty or a layout that was put into ``param_groups`` since the last step."""
        penalty, layout = group[self._object], group["layout"]
        old_penalty, old_layout = self._accepted.get(index, (penalty, layout))
        if penalty is not old_penalty or layout != old_layout:
            layout = group["layout"] = Layout.parse(layout).written
            if penalty is not None:
                self._check_penalty(group)
            for param in group["params"]:
                self._forget(self.state.get(param, {}))
        self._accepted[index] = penalty, layout

    def _forget(self, state: dict[str, Any]) -> None:
        """Drop what a parameter's state holds about its former penalty or layout."""

    def _check_settings(self, group: Group) -> None:
        """Raise on a setting that no step could use; schedules can change these at any time."""
        lr = group.get("lr", 0.0)
        checks.number("lr", lr.item() if isinstance(lr, Tensor) and lr.numel() == 1 else lr)
        if group["alpha"] is not None:
            checks.number("alpha", group["alpha"])
        elif group["penalty"] is not None:
            raise ValueError("A penalty needs its strength: pass alpha=, such as alpha=1e-3.")

    def _check_rows(self, group: Group, rows: Tensor) -> None:
        """Raise if the group's penalty cannot serve this optimizer on such rows."""
        check_gradient(group[self._object])
        with torch.no_grad():
            group[self._object](torch.zeros_like(rows))

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, whose settings default to the optimizer's. A refused one leaves no trace."""
        super().add_param_group(dict(param_group) if isinstance(param_group, dict) else param_group)
        group = self.param_groups.pop()
        group["layout"] = Layout.parse(group["layout"]).written
        if group.get("maximize"):
            raise ValueError(f"{type(self).__name__} has no maximize; negate the loss instead.")
        self._check_settings(group)
        if group[self._object] is not None:
            self._check_penalty(group)
        group.update({key: _no_numpy(group[key]) for key in self.defaults})
        self._accepted[len(self.param_groups)] = group[self._object], group["layout"]
        self.param_groups.append(group)

    def _check_penalty(self, group: Group) -> None:
        penalty = group[self._object]
        check_penalty(penalty, self._object)
        check_fixed(penalty)
        seen = set()
        for param in group["params"]:
            if hasattr(param, "placements"):
                raise TypeError(
                    f"{type(self).__name__} cannot penalise a sharded DTensor; attach a "
                    "torchortho.Regularizer to one of torch's optimizers instead."
                )
            if param.ndim < 2 and (group["layout"] or param.ndim < traits_of(penalty).least_axes):
                raise ValueError(
                    f"{type(penalty).__name__} with layout={group['layout']!r} cannot apply to a "
                    f"parameter of shape {tuple(param.shape)}. Put biases and gains in a group of "
                    "their own, such as {'params': biases, 'penalty': None}."
                )
            rows = as_matrix(param.detach(), group["layout"])
            if rows.shape not in seen:
                seen.add(rows.shape)
                self._check_rows(group, rows)

    def _begin(self, closure: Closure) -> tuple[Any, list[tuple[Group, list[Tensor]]]]:
        """Run the closure, and return its loss and each group's parameters with a gradient."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        active = []
        for index, group in enumerate(self.param_groups):
            for param in group["params"][:1]:
                refuse_capture(param.device, f"{type(self).__name__} counts its steps on the host")
            self._check_settings(group)
            self._follow_changes(index, group)
            active.append((group, [param for param in group["params"] if param.grad is not None]))
        return loss, active

    def _read(self, param: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``param``, or in half precision its float32 master, and the dense gradient."""
        return self._master(param), self._gradient(param)

    @staticmethod
    def _gradient(param: Tensor) -> Tensor:
        assert param.grad is not None
        return working(param.grad.to_dense() if param.grad.is_sparse else param.grad)

    def _master(self, param: Tensor) -> Tensor:
        weight = working(param)
        if weight is not param:
            state = self.state[param]
            if "master" in state:
                # Entries that were changed from outside since the last step take precedence.
                weight = state["master"].where(state["master"].to(param.dtype) == param, weight)
            state["master"] = weight
        return weight

    @staticmethod
    def _write(param: Tensor, weight: Tensor) -> None:
        """Round an updated master back into its parameter."""
        if weight is not param:
            param.copy_(weight)

    def _shapes(self, group: Group, param: Tensor) -> dict[str, Shape]:
        """Return the shapes of the tensors that a parameter's state may hold."""
        return dict.fromkeys(_LIKE_PARAM, tuple(param.shape)) | {"gap": (), "intercept": ()}

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values, with no penalty, for ``torch.load``'s default mode."""
        saved = super().state_dict()
        # The number goes in the groups, as distributed checkpointing would drop a third key.
        saved["param_groups"] = [
            storage.stamped({k: _no_numpy(v) for k, v in group.items() if k != self._object})
            for group in saved["param_groups"]
        ]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a saved state. Each group keeps the penalty that it has now."""
        # Hooks keep the penalties, and the dtypes that torch would change to each parameter's own.
        # So a user's hooks run outside them, and see nothing unusual.
        objects = [group[self._object] for group in self.param_groups]
        loaded: dict[str, Any] = {}

        def remember(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            saved = _upgraded(type(self), saved)
            for group, own in zip(saved["param_groups"], objects, strict=False):
                if missing := sorted(set(self.defaults) - {self._object, "differentiable", *group}):
                    raise ValueError(
                        f"The saved state lacks {missing}, so it is not from a "
                        f"{type(self).__name__}; load it into the class that saved it."
                    )
                self._check_settings({**group, self._object: own})
            for group, here in zip(saved["param_groups"], self.param_groups, strict=False):
                for key, param in zip(group["params"], here["params"], strict=False):
                    shapes = self._shapes({**here, **group}, param)
                    check_entries(f"parameter {key}", saved["state"].get(key, {}), shapes)
            loaded.update(saved)
            return saved

        def restore(_: torch.optim.Optimizer) -> None:
            groups = zip(self.param_groups, loaded["param_groups"], objects, strict=True)
            for group, saved, own in groups:
                group[self._object] = own
                for param, key in zip(group["params"], saved["params"], strict=True):
                    for name, value in loaded["state"].get(key, {}).items():
                        self.state[param][name] = _loaded(name, value, param)
            self._accept_groups()

        with (
            self.register_load_state_dict_pre_hook(remember),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)


def _upgraded(owner: type, saved: dict[str, Any]) -> dict[str, Any]:
    """Return a saved state in the current format, with no number left in its groups."""
    saved = {**saved, "param_groups": [dict(group) for group in saved["param_groups"]]}
    for group in saved["param_groups"]:
        if storage.KEY in group:
            saved[storage.KEY] = group.pop(storage.KEY)
    return storage.upgraded(owner, saved)


def _loaded(name: str, value: Any, param: Tensor) -> Any:
    """Return a copy of a saved entry, on the device and in the precision that ``param`` needs."""
    if not isinstance(value, Tensor) or name == "step":
        return copy.deepcopy(value)
    return adapted(name, value, param.device, param.dtype).clone()


def _no_numpy(value: Any) -> Any:
    """Return NumPy scalars, alone or in a tuple, as Python's own."""
    if isinstance(value, tuple):
        return tuple(map(_no_numpy, value))
    return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value
