"""A class tree, read from the forms in which users give one."""

import numbers
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from torchortho._core import checks

#: Each child's parent, or each row's parent by index.
Parents = Mapping[Any, Any] | Sequence[int | None]


def read_tree(parents: Parents) -> tuple[dict[Any, int], list[int]]:
    """Return each node's row, and each row's parent by row, with −1 for the root."""
    if not isinstance(parents, Mapping):
        listed = checks.listed("parents", parents)
        for row, parent in enumerate(listed):
            known = isinstance(parent, numbers.Integral) and -1 <= int(parent) < len(listed)
            if not known and parent is not None:
                raise ValueError(
                    f"parents[{row}] is {parent!r}, but must be a row index below {len(listed)}, "
                    "or -1 or None for the root."
                )
        parents = {row: -1 if parent is None else parent for row, parent in enumerate(listed)}
    if not parents:
        raise ValueError("parents is empty; map each child to its parent.")
    nodes, uppers = (checks.listed("parents", list(x)) for x in (parents, parents.values()))
    if not all(isinstance(parent, Hashable) for parent in uppers):
        raise TypeError("parents must map each child to its one parent, not to a list of nodes.")
    rows = {node: row for row, node in enumerate(nodes)}
    if len(rows) < len(nodes):
        raise ValueError("parents names a child twice; give each child one parent.")
    roots = list(dict.fromkeys(parent for parent in uppers if parent not in rows))
    if len(roots) > 1:
        raise ValueError(
            f"parents has more than one root: neither {roots[0]!r} nor {roots[1]!r} has a parent. "
            'Give the top nodes one parent, such as "root".'
        )
    above = [rows.get(parent, -1) for parent in uppers]
    for row in range(len(above)):
        for depth, upper in enumerate(lineage(above, row)):
            if depth == len(above):  # More steps than nodes, so the walk is inside a cycle.
                raise ValueError(f"parents has a cycle through {nodes[upper]!r}, so it is no tree.")
    return rows, above


def lineage(above: Sequence[int], row: int) -> Iterator[int]:
    """Yield ``row``, and then its ancestors up to a child of the root."""
    while row >= 0:
        yield row
        row = above[row]
