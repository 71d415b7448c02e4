"""One weight of a model, read as rows."""

from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from torchortho._core.layouts import Layout
from torchortho._core.numerics import accumulator, full_precision
from torchortho._model.kinds import known_layout
from torchortho._model.shards import check_unsliced, is_sharded, shard_like, whole


def computed_weights(module: nn.Module) -> dict[str, Any]:
    """Map each attribute that ``module`` computes from other parameters to what computes it."""
    found: dict[str, Any] = {}
    if parametrize.is_parametrized(module):
        found.update(module.get_submodule("parametrizations").named_children())
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, (WeightNorm, SpectralNorm)):
            found[hook.name] = hook
        elif isinstance(hook, BasePruningMethod):
            found[hook._tensor_name] = hook
    return found


def parameters_behind(module: nn.Module, attribute: str, source: Any) -> list[Tensor]:
    """Return the parameters that make up a weight; ``source`` is what computes it, or None."""
    if source is None:
        return [getattr(module, attribute)]
    if isinstance(source, nn.Module):
        return list(source.parameters())
    suffixes = ("_g", "_v") if isinstance(source, WeightNorm) else ("_orig",)
    return [getattr(module, attribute + suffix) for suffix in suffixes]


def _compute(module: nn.Module, attribute: str, source: Any) -> Tensor:
    """Compute a parametrized weight afresh, without advancing spectral_norm's power iteration."""
    if isinstance(source, WeightNorm):
        return source.compute_weight(module)
    if isinstance(source, BasePruningMethod):
        return source.apply_mask(module)
    if isinstance(source, SpectralNorm):
        # The next forward pass overwrites u and v, which the penalty's backward pass still needs.
        held: Any = SimpleNamespace()
        for name in (attribute + suffix for suffix in ("_orig", "_u", "_v")):
            setattr(held, name, getattr(module, name).clone())
        return source.compute_weight(held, do_power_iteration=False)
    training = [part for part in source.modules() if part.training]
    try:
        for part in training:
            part.training = False
        return source()
    finally:
        for part in training:
            part.training = True


def _home(tensor: Any) -> tuple[Any, ...]:
    shards = (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else ()
    return tensor.device, tensor.dtype, *shards


def _like(reference: Tensor, tensor: Tensor) -> Tensor:
    if _home(reference) == _home(tensor):
        return reference
    return shard_like(whole(reference).to(tensor.device, tensor.dtype), tensor)


class Weight:
    """The tensor ``module.attribute``, looked up at each use.

    Holding the place rather than the tensor survives ``fully_shard``, ``to_empty`` and
    ``load_state_dict(assign=True)``, which all replace the parameter. With no ``layout`` it takes
    its layer's own, which must be known.
    """

    #: W₀, stored and sharded as the weight is. With it, the rows are those of W − W₀.
    reference: Tensor | None = None
    #: Whether the user gave a layout.
    has_layout = False
    #: The layer's gain over σ₁ of the rows, if a bound on σ₁ is to hold for the layer itself.
    bound_factor = 1.0
    #: An embedding's padding row of zeros, which torch never updates. The rows leave it out.
    padding: int | None = None
    #: The shape of the rows as format 2 read them, if they are now read in another layout.
    former_shape: tuple[int, ...] | None = None

    def __init__(
        self, name: str, module: nn.Module, attribute: str, layout: Layout | None = None
    ) -> None:
        self.name, self.module, self.attribute = name, module, attribute
        # Attention's own layout has the queries, keys and values as 3 matrices, one above another.
        self.packed = 3 if layout is None and attribute == "in_proj_weight" else 1
        layout = layout or known_layout(module, attribute)
        assert layout is not None
        # A layout with no name is that of a one-axis weight, which is read as a single row.
        self._least_axes = 1 if layout.name is None else 2
        # FSDP2's own parameter, for which the module at times holds a gathered copy.
        self.shard: Tensor | None = None
        self.source = computed_weights(module).get(attribute)
        self.stored_shape: tuple[int, ...] = ()
        check_unsliced(name, module, self.parameters()[0])
        with torch.no_grad():
            self.stored_shape = tuple(self.tensor().shape)
        self.read_as(layout)

    def read_as(self, layout: Layout) -> None:
        """Take the rows that this layout gives, or raise if it does not fit the weight."""
        self.layout = layout
        try:
            self.leave_out(None)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None

    def leave_out(self, padding: int | None) -> None:
        """Leave an embedding's ``padding`` row out of the rows. With None, keep every row."""
        self.padding = padding
        self.shape = tuple(self.as_rows(torch.empty(self.stored_shape, device="meta")).shape)

    def refresh(self, shards: dict[tuple[nn.Module, str], nn.Parameter]) -> None:
        """Notice a parametrization or sharding that has come or gone since the last use."""
        plain = self.attribute in self.module._parameters
        self.source = None if plain else computed_weights(self.module).get(self.attribute)
        self.shard = shards.get((self.module, self.attribute)) if shards else None

    def parameters(self) -> list[Tensor]:
        """Return the leaves that an optimizer moves."""
        if self.shard is not None:
            return [self.shard]
        return parameters_behind(self.module, self.attribute, self.source)

    def tensor(self) -> Tensor:
        """Return the weight as the layer stores it, still sharded if it is."""
        if self.source is None:
            (tensor,) = self.parameters()
        else:
            tensor = _compute(self.module, self.attribute, self.source)
        resized = self.stored_shape not in ((), tensor.shape)
        if resized or tensor.ndim < self._least_axes or tensor.numel() == 0:
            expected = self.stored_shape or "a matrix"
            raise ValueError(
                f"{self.name} has shape {tuple(tensor.shape)} where {expected} was expected. "
                "DeepSpeed ZeRO-3 and FSDP1 leave such a placeholder shard outside the forward "
                "pass; use FSDP2 (`fully_shard`) or DDP. If the layer was resized, make a new "
                "Regularizer."
            )
        return tensor

    def rows(self) -> Tensor:
        """Return the whole weight, less its reference, as ``(..., T, d)``, differentiably."""
        tensor = self.tensor()
        return self.as_rows(tensor if self.reference is None else tensor - self.origin(tensor))

    @torch.no_grad()
    def refer(self, reference: Tensor) -> None:
        """Keep a copy of ``reference`` as W₀."""
        self.reference = _like(reference.detach(), self.tensor()).clone()

    def origin(self, tensor: Tensor) -> Tensor:
        """Return W₀, after following the weight ``tensor`` to its device, dtype and shards."""
        assert self.reference is not None
        if _home(self.reference) != _home(tensor):
            self.reference = _like(self.reference, tensor)
        return self.reference

    def from_rows(self, rows: Tensor) -> Tensor:
        """Return the stored weight whose ``rows`` are these. A padding row stays as it is."""
        stored = self.as_stored(rows)
        stored = stored if self.reference is None else stored + self.origin(self.tensor())
        if self.padding is None:
            return stored
        return stored.where(self.as_stored(torch.ones_like(rows)) != 0, self.tensor())

    def rounding(self) -> Tensor | None:
        """Bound the spectral norm of what rounding W leaves in each matrix of W − W₀.

        Independent errors have about the norm of their longest row plus their longest column
        (Bandeira and van Handel, 2016), and each is at most eps/2 of its entry of W.
        """
        if self.reference is None:
            return None
        rows = self.as_rows(self.tensor().detach())
        lengths = [
            torch.linalg.vector_norm(rows, dim=axis, dtype=accumulator(rows.dtype)).amax(-1)
            for axis in (-1, -2)
        ]
        return torch.finfo(rows.dtype).eps / 2 * (lengths[0] + lengths[1])

    def as_rows(self, stored: Tensor) -> Tensor:
        """Read a tensor that is stored like the weight, such as its gradient."""
        stored = whole(stored)
        if self.padding is not None:
            stored = torch.cat([stored[: self.padding], stored[self.padding + 1 :]])
        if self.packed > 1:
            stored = stored.unflatten(0, (self.packed, -1))
        return self.layout.rows(stored) if stored.ndim > 1 else stored.unsqueeze(0)

    def gradient_rows(self) -> Tensor:
        """Return the rows of the gradient, for a weight that is a parameter itself."""
        parameter = self.parameters()[0]
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        return self.as_rows(gradient.to_dense() if gradient.is_sparse else gradient)

    def as_stored(self, rows: Tensor) -> Tensor:
        """Invert ``as_rows``."""
        tensor, at = self.tensor(), self.padding
        if at is None:
            return shard_like(self.layout.stored(rows, tensor.shape), tensor)
        rows = self.layout.stored(rows, (len(tensor) - 1, tensor.shape[1]))
        return shard_like(torch.cat([rows[:at], torch.zeros_like(rows[:1]), rows[at:]]), tensor)

    def backward(self, gradient: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each trainable parameter with its gradient, given the gradient of the rows."""
        leaves = [p for p in self.parameters() if p.requires_grad]
        if self.source is None or not leaves:
            return [(p, self.as_stored(gradient)) for p in leaves]
        with torch.enable_grad(), full_precision(gradient.device):
            parts = torch.autograd.grad(self.rows(), leaves, gradient, materialize_grads=True)
        return list(zip(leaves, parts, strict=True))

    def mesh(self) -> Any:
        """Return the device mesh over which the weight is sharded, or None."""
        leaf: Any = self.parameters()[0]
        return leaf.device_mesh if is_sharded(leaf) else None

    def device(self) -> torch.device:
        """Return where the whole weight is computed on, which under CPU offload is not its home."""
        mesh = self.mesh()
        return self.parameters()[0].device if mesh is None else torch.device(mesh.device_type)

    def key(self) -> tuple[Hashable, ...]:
        """Return what the weights of one batch have in common."""
        leaf = self.parameters()[0]
        return self.shape, leaf.dtype, leaf.device, self.mesh(), self.bound_factor
