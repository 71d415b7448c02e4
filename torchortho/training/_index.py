"""What a selector covers, looked up so that a list of names takes linear time."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

#: A module's name and the module, after those of every module that contains it.
Path = Sequence[tuple[str, nn.Module]]


class Index:
    """Modules or their weights, each given as a path and the weight's name, if any."""

    def __init__(self, items: Iterable[tuple[Path, str | None]]) -> None:
        self._paths: list[Path] = []
        self._names: defaultdict[str, list[int]] = defaultdict(list)
        self._modules: defaultdict[int, list[int]] = defaultdict(list)
        # '*.w*' means layers such as w1 and wo, not every name that ends in '.weight'.
        self._weights: defaultdict[str, list[int]] = defaultdict(list)
        for position, (path, weight) in enumerate(items):
            self._paths.append(path)
            for name, module in path:
                self._names[name].append(position)
                self._modules[id(module)].append(position)
            if weight:
                plain = weight.rpartition(".")[2] == "weight"
                (self._weights if plain else self._names)[weight].append(position)

    def find(self, *parts: Any) -> list[int]:
        """Return the positions that these selectors cover. All but a function reach within."""
        return sorted({position for part in parts for position in self._find(part)})

    def _find(self, part: Any) -> list[int]:
        if isinstance(part, str):
            tables = [self._names, self._weights][: 1 + part.endswith("weight")]
            if set(part).isdisjoint("*?["):
                return [position for table in tables for position in table.get(part, [])]
            fits = re.compile(fnmatch.translate(part)).match
            return [i for table in tables for name in filter(fits, table) for i in table[name]]
        if isinstance(part, nn.Module):
            return self._modules.get(id(part), [])
        paths = enumerate(self._paths)
        if isinstance(part, type):
            return [i for i, path in paths if any(isinstance(one, part) for _, one in path)]
        return [i for i, path in paths if part(*path[-1])]
