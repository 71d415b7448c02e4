"""A step's many small kernels as one CUDA graph, which the host launches at once."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchortho._core.products import tf32_allowed

#: Dicts of tensors, which a function reads, updates in place, or removes.
States = list[dict[str, Tensor]]

#: Kernels are compiled and checked, and libraries make their handles, in the first calls.
_EAGER_CALLS = 2


def has_graphs(device: torch.device) -> bool:
    """Say whether work on ``device`` can be captured."""
    return device.type == "cuda"


class Replay:
    """Calls a function of the weights and ``states``, from a graph once that has proved right.

    The weights must stay where they are. The results are overwritten by the next call.
    """

    def __init__(self) -> None:
        self.possible, self._calls = True, 0
        self._key: Hashable = None
        self._graph: Any = None
        self._results: Any = None

    def __call__(
        self,
        function: Callable[[States], Any],
        states: States,
        device: torch.device,
        key: Hashable = None,
    ) -> Any:
        """``key`` stands for all else that the function depends on; a new one is captured anew."""
        self._calls += 1
        # If the caller is capturing a graph of its own, that takes this step in.
        nested = torch.cuda.is_current_stream_capturing()
        if not self.possible or self._calls <= _EAGER_CALLS or nested:
            return function(states)
        key = key, tf32_allowed(), torch.is_inference_mode_enabled(), *map(frozenset, states)
        with torch.cuda.device(device):
            if key != self._key:
                self._key, self._graph, self._results = key, None, []
                return self._capture(function, states)
            for state, static in zip(states, self._static, strict=True):
                for name, tensor in state.items():
                    if tensor is not static[name]:
                        static[name].copy_(tensor)
            self._graph.replay()
        _replace(states, self._after)
        return self._results

    def _capture(self, function: Callable[[States], Any], states: States) -> Any:
        """Run eagerly on copies, then capture and replay, and keep the graph if the two agree."""
        copies = [{name: tensor.clone() for name, tensor in state.items()} for state in states]
        expected, waits = _rehearse(function, copies)
        if waits:
            self.possible = False
            _replace(states, copies)
            return expected
        self._static, self._after = [[dict(state) for state in states] for _ in range(2)]
        try:
            graph, results = _record(lambda: function(self._after))
            graph.replay()
            agrees = _agree([results, self._after], [expected, copies])
            fault = None if agrees else "its result differed"
        except RuntimeError as error:
            fault = str(error).partition("\n")[0]
            # A failed capture leaves the random generator in capture mode, until one succeeds.
            with contextlib.suppress(RuntimeError):
                _record(lambda: torch.zeros(1, device=torch.cuda.current_stream().device))
        if fault is None:
            self._graph, self._results = graph, results
            _replace(states, self._after)
            return results
        self.possible, self._static, self._after = False, [], []
        _replace(states, copies)
        warnings.warn(
            f"torchortho could not replay its step as a CUDA graph ({fault}), so it runs eagerly. "
            "The results are the same, and small weights take longer.",
            stacklevel=2,
        )
        return expected


def _record(function: Callable[[], Any]) -> tuple[Any, Any]:
    """Return a graph of the function, and the results that a replay fills."""
    graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # Freeing an older graph would spoil the capture.
    try:
        # The outer block restores the stream, which torch omits after a failure. Other threads,
        # such as a data loader's, may go on using CUDA meanwhile.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
        ):
            return graph, function()
    finally:
        if collects:
            gc.enable()


def _rehearse(function: Callable[[States], Any], states: States) -> tuple[Any, bool]:
    """Return the function's results, and whether it waited for the device, as a graph cannot."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            results = function(states)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return results, any("called a synchronizing" in str(warning.message) for warning in caught)


def _agree(replayed: Any, eager: Any) -> bool:
    """Compare loosely enough for sums in another order. A faulty graph is wrong by far more."""
    for found, wanted in zip(tree_leaves(replayed), tree_leaves(eager), strict=True):
        if found is wanted or not isinstance(found, Tensor):
            continue
        found, wanted = (x.float().nan_to_num(0.0, 0.0, 0.0) for x in (found, wanted))
        if (found - wanted).norm() > 1e-2 * wanted.norm():
            return False
    return True


def _replace(states: States, new: States) -> None:
    for state, entries in zip(states, new, strict=True):
        state.clear()
        state.update(entries)
