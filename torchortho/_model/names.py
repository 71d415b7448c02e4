"""The modules of a model under their names, and which of them a selector covers."""

import difflib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

Single = str | nn.Module | type[nn.Module] | Callable[[str, nn.Module], bool]
Selector = Single | Sequence[Single] | None
#: A module's name and the module, after those of every module that contains it.
Path = tuple[tuple[str, nn.Module], ...]

# The children that compile, FSDP1 and activation checkpointing put between a name's parts.
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


class Place(NamedTuple):
    """A module under its name, and the path that leads to it."""

    name: str
    module: nn.Module
    path: Path


def places(model: nn.Module, name: str = "", above: tuple = ()) -> Iterator[Place]:
    """Walk the model, naming its modules as they were named before any wrapping."""
    place = Place(name, model, (*above, (name, model)))
    yield place
    parallel = isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    for key, child in model._modules.items():
        if child is None or key == "parametrizations" or any(child is m for _, m in place.path):
            continue
        hidden = key in WRAPPED or (parallel and key == "module")
        yield from places(child, name if hidden else join(name, key), place.path)


def unwrapped(model: object) -> nn.Module:
    """Return the model within the wrappers of ``torch.compile`` and data parallelism."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but got {type(model).__name__}.")
    return [place.module for place in places(model) if not place.name][-1]


def parse(name: str, selector: object) -> list[Single]:
    """Return a selector as a list of globs, modules, module types and predicates."""
    many = isinstance(selector, (list, tuple, set, frozenset))
    parts: list[Any] = [] if selector is None else list(selector) if many else [selector]  # type: ignore[call-overload]
    for part in parts:
        is_other_class = isinstance(part, type) and not issubclass(part, nn.Module)
        if is_other_class or not (isinstance(part, str) or callable(part)):
            hint = ""
            if isinstance(part, float):
                hint = " For a Regularizer's strength pass alpha=, and for compress's share keep=."
            elif isinstance(part, Tensor):
                hint = " Pass the layer that holds it, or its name."
            raise TypeError(
                f"{name} must be a glob such as '*.mlp.*', a module, a module type, a function of "
                f"(name, module), or a list of those, but got {type(part).__name__}.{hint}"
            )
    return parts


def shown(part: object) -> str:
    """Describe a selector in one line."""
    return f"<a {type(part).__name__}>" if isinstance(part, nn.Module) else repr(part)


def some(names: Sequence[str]) -> str:
    """List the first few names."""
    return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)


class Index:
    """Modules or their weights, each given as a path and the weight's name, if any.

    A name is looked up, so a list of names takes linear time.
    """

    def __init__(self, items: Iterable[tuple[Path, str | None]]) -> None:
        self._paths: list[Path] = []
        self._names: defaultdict[str, list[int]] = defaultdict(list)
        self._by_module: defaultdict[int, list[int]] = defaultdict(list)
        # Names that end in '.weight' are kept apart, so that '*.w*' means layers such as w1 and wo.
        self._weights: defaultdict[str, list[int]] = defaultdict(list)
        for position, (path, weight) in enumerate(items):
            self._paths.append(path)
            for name, module in path:
                self._names[name].append(position)
                self._by_module[id(module)].append(position)
            if weight:
                plain = weight.rpartition(".")[2] == "weight"
                (self._weights if plain else self._names)[weight].append(position)

    def find(self, *parts: Any) -> list[int]:
        """Return the positions that these selectors cover. All but a function reach within."""
        return sorted({position for part in parts for position in self._find(part)})

    def require(self, what: str, selector: Selector, noun: str) -> list[int]:
        """Do `find` for the argument ``what``. A name or a module that finds nothing raises."""
        parts = parse(what, selector)
        for part in parts:
            if isinstance(part, (str, nn.Module)) and not self._find(part):
                raise ValueError(self.no_match(what, part, noun))
        return self.find(*parts)

    def no_match(self, what: str, part: object, noun: str) -> str:
        """Return the message for a selector that finds no ``noun``, with the nearest names."""
        names = list(dict.fromkeys(path[-1][0] for path in self._paths))
        rule = "A module must be a part of this very model"
        if not isinstance(part, nn.Module):
            meant = any(f".{part}." in f"{name}." for name in [*self._names, *self._weights])
            rule = "A glob must match a whole name" + f", as '*.{part}' does" * meant
        if isinstance(part, str):
            inside = [name for name in names if part.strip("*.") in name]
            names = inside or difflib.get_close_matches(part, names, len(names) + 1, cutoff=0.0)
        return (
            f"{what}={shown(part)} matches no {noun}. {rule}, and the model's layers include "
            f"{some(names) or 'none'}."
        )

    def _find(self, part: Any) -> list[int]:
        if isinstance(part, str):
            tables = [self._names, self._weights] if part.endswith("weight") else [self._names]
            if set(part).isdisjoint("*?["):
                return [position for table in tables for position in table.get(part, [])]
            fits = re.compile(fnmatch.translate(part)).match
            return [i for table in tables for name in filter(fits, table) for i in table[name]]
        if isinstance(part, nn.Module):
            return self._by_module.get(id(part), [])
        paths = enumerate(self._paths)
        if isinstance(part, type):
            return [i for i, path in paths if any(isinstance(one, part) for _, one in path)]
        return [i for i, path in paths if part(*path[-1])]
