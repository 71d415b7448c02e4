"""Second moments of what passes through each weight, summed batch by batch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchortho._core.numerics import full_precision
from torchortho._model.factorize import Basis
from torchortho._model.kinds import CONVOLUTIONS, EMBEDDINGS, TRANSPOSED, is_fused_experts
from torchortho.compression._batches import Loss, Reader, moved
from torchortho.compression._cuts import Moments
from torchortho.compression._layers import Matrix, forward_name
from torchortho.compression._stacks import dense_multiply, run_experts

_ATTENTION_INPUTS = {"query": "q_proj_weight", "key": "k_proj_weight", "value": "v_proj_weight"}


class Recorder(Reader):
    def __init__(self, model: nn.Module, bases: Mapping[Matrix, Basis], loss: Loss | None) -> None:
        super().__init__(model)
        self.bases, self.loss = bases, loss
        self.sums: dict[Matrix, dict[bool, Moments]] = {matrix: {} for matrix in bases}
        # This zero is added to every watched output. Differentiating by it alone sends a gradient
        # through all of them, and computes none for a weight.
        self.anchor = torch.zeros((), device=next(model.parameters()).device, requires_grad=True)

        watched: dict[Any, dict[str, Matrix]] = {module: {} for module in self.model.modules()}
        for matrix in bases:
            for weight in matrix.weights(self.model):
                watched[weight.module][weight.attribute] = matrix
        for module, own in watched.items():
            if type(module).forward is nn.MultiheadAttention.forward:
                self._watch_attention(module, own, watched[module.out_proj].get("weight"))
            elif own and is_fused_experts(module):
                self._watch_experts(module, own)
            elif own and isinstance(module, EMBEDDINGS):
                self._watch_embedding(own["weight"], module)
            elif own:
                self._watch_layer(own["weight"], module)
            elif isinstance(module, nn.RNNBase):
                # cuDNN differentiates a recurrent layer in training mode only.
                module.train().dropout = 0.0

    def add(self, batch: Any) -> None:
        if self.loss is None:
            super().add(batch)
            return
        with self.reading(batch, gradients=True):
            value = self.loss(self.model, moved(batch, self.model))
            if not isinstance(value, Tensor) or value.numel() != 1:
                found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
                raise TypeError(f"The loss must be a tensor of one number, but got {found}.")
            if not value.isfinite():
                raise ValueError(f"The loss is {value.item()} on a batch, but must be finite.")
            if value.requires_grad:
                (gradient,) = torch.autograd.grad(value, self.anchor, allow_unused=True)
            if not value.requires_grad or gradient is None:
                raise ValueError(
                    "The loss has no gradient at any selected layer. loss(model, batch) must call "
                    "the model that it is given, and not detach the result."
                )

    def moments(self, matrix: Matrix) -> list[Moments]:
        """Return a weight's sums for each way in which it was used; none, if it was not reached."""
        uses = list(self.sums[matrix].values())
        if not all(use.signal.isfinite().all() and use.importance.isfinite().all() for use in uses):
            raise ValueError(
                f"The outputs of {matrix.names[0]}, or their gradients, are not finite. "
                "Check the batches for NaN, and run a float16 model in bfloat16 or float32."
            )
        return uses

    def _sums_of(self, matrix: Matrix, lookup: bool) -> Moments:
        if lookup not in self.sums[matrix]:
            U = self.bases[matrix].vectors
            signal = U.new_zeros(*U.shape[:-2], U.shape[-1], U.shape[-1])
            positions = U.new_zeros(U.shape[:-2])
            self.sums[matrix][lookup] = Moments(signal, signal.clone(), positions, lookup)
        return self.sums[matrix][lookup]

    def _watched(self, output: Tensor, on_gradient: Callable[[Tensor], None]) -> Tensor:
        """Return the output, from which a backward pass will call ``on_gradient``."""
        if self.loss is not None and torch.is_grad_enabled():
            output = output + self.anchor.to(output)
            # The loss may have called the model again by then, with other padding.
            output.register_hook(lambda _, masks=self.masks: setattr(self, "masks", masks))
            output.register_hook(on_gradient)
        return output

    def _record(
        self, matrix: Matrix, y: Tensor, bias: Tensor | None, as_rows: Callable, item: Any = ...
    ) -> Tensor:
        """Add an output, and later its gradient. ``item`` picks one matrix of a stack.

        ``as_rows`` turns either one into a row for each position, without the padding.
        """
        sums, U = self._sums_of(matrix, lookup=False), self.bases[matrix].vectors[item]
        rows = as_rows(y.detach() if bias is None else y.detach().to(U.dtype) - bias)
        sums.positions[item] += rows.shape[-2]
        _add_squares(sums.signal[item], rows, U)
        return self._watched(y, lambda g: _add_squares(sums.importance[item], as_rows(g), U))

    def _watch_layer(self, matrix: Matrix, layer: Any) -> None:
        bias, as_rows = layer.bias, self.tokens
        if isinstance(layer, CONVOLUTIONS + TRANSPOSED):
            axes = len(layer.kernel_size)
            bias = None if bias is None else bias.view(-1, *[1] * axes)

            def as_rows(x: Tensor) -> Tensor:
                rows = self.tokens(x.movedim(-1 - axes, -1))
                return rows.unflatten(1, matrix.shape[:-1]).movedim(0, -2)

        layer.register_forward_hook(
            lambda _, inputs, output: self._record(matrix, output, bias, as_rows), prepend=True
        )

    def _watch_embedding(self, matrix: Matrix, layer: nn.Module) -> None:
        U = self.bases[matrix].vectors
        with full_precision(U.device):
            reader = self.bases[matrix].rows.to(U).mT @ U

        def record(_: nn.Module, args: tuple, kwargs: dict, y: Tensor) -> Tensor:
            sums = self._sums_of(matrix, lookup=True)
            tokens = self.tokens([*args, *kwargs.values()][0].unsqueeze(-1)).flatten()
            sums.positions.add_(len(tokens))
            _add_squares(sums.importance, U[tokens.to(U.device)])
            return self._watched(y, lambda g: _add_squares(sums.signal, self.tokens(g), reader))

        layer.register_forward_hook(record, with_kwargs=True, prepend=True)

    def _watch_attention(self, layer: Any, own: dict[str, Matrix], output: Matrix | None) -> None:
        """Hook the attention layer itself, since it calls none of its projections as a module.

        The queries, keys and values are projected before the call, during which the layer's own
        weights for them are the identity.
        """
        weights, size = {name: getattr(layer, name) for name in own}, layer.embed_dim
        identities = {
            k: torch.eye(size).to(W).repeat(len(W) // size, 1) for k, W in weights.items()
        }

        def as_rows(x: Tensor) -> Tensor:
            return self.tokens(x if layer.batch_first or x.ndim == 2 else x.transpose(0, 1))

        def before(_: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
            inputs = dict(zip(_ATTENTION_INPUTS, args, strict=False))
            inputs.update({k: kwargs.pop(k) for k in _ATTENTION_INPUTS if k in kwargs})
            for item, (argument, name) in enumerate(_ATTENTION_INPUTS.items()):
                if name in own:
                    y = inputs[argument] @ weights[name].mT
                    inputs[argument] = self._record(own[name], y, None, as_rows)
                elif "in_proj_weight" in own:
                    y = inputs[argument] @ weights["in_proj_weight"].chunk(3)[item].mT
                    inputs[argument] = self._record(own["in_proj_weight"], y, None, as_rows, item)
            layer._parameters.update(identities)
            return (*inputs.values(), *args[3:]), kwargs

        def after(_: nn.Module, inputs: tuple, result: tuple) -> tuple:
            layer._parameters.update(weights)
            if output is None:
                return result
            return self._record(output, result[0], layer.out_proj.bias, as_rows), *result[1:]

        layer.register_forward_pre_hook(before, with_kwargs=True)
        layer.register_forward_hook(after, prepend=True)

    def _watch_experts(self, experts: Any, own: dict[str, Matrix]) -> None:
        def multiply(mask: Any, name: str, expert: int, x: Tensor, tokens: Tensor) -> Tensor:
            output = dense_multiply(experts, name, expert, x)
            if name not in own:
                return output
            real = ... if mask is None else mask[tokens]
            return self._record(own[name], output, None, lambda y: y[real], expert)

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            watched = functools.partial(multiply, self.mask_for(hidden_states))
            return run_experts(experts, watched, hidden_states, top_k_index, top_k_weights)

        setattr(experts, forward_name(experts), forward)


def _add_squares(total: Tensor, rows: Tensor, basis: Tensor | None = None) -> None:
    """Add zᵀ z to ``total``, where z is ``rows @ basis``."""
    with full_precision(total.device):
        z = rows.to(total) if basis is None else rows.to(total) @ basis
        total += z.mT @ z
