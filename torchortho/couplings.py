"""Coupling matrices K with structure, for ``Orthogonality`` and ``DisjointSupport``."""

import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from torchortho import _checks, _coupling
from torchortho._coupling import Coupling

__all__ = ["Coupling", "groups", "tree"]


def _plain(value: Any) -> Any:
    """Return an array or a tensor as Python values. Tensors hash by identity, not by value."""
    return value.tolist() if hasattr(value, "tolist") else value


def _listed(name: str, values: Any) -> list[Any]:
    values = _plain(values)
    if isinstance(values, (str, bytes, set, Mapping)) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must have one entry per row, but got {type(values).__name__}.")
    return [_plain(value) for value in values]


def groups(
    labels: Iterable[Hashable], *, within: float = 1.0, between: float = 0.0, gamma: float = 1.0
) -> Coupling:
    """K_ij = ``within`` if rows i and j share a label and ``between`` if not; K_ii = ``gamma``.

    The value and gradient never build the T × T matrix. With ``between=0`` they cost only what
    the groups cost one by one. As everywhere, the default ``gamma=1`` includes weight decay.

    >>> groups(["a", "a", "b"], gamma=0).dense().tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0], [0.0, 0.0, 0.0]]
    """
    listed = _listed("labels", labels)
    if not listed:
        raise ValueError("labels is empty; give one label per row.")
    if not all(isinstance(label, Hashable) for label in listed):
        raise TypeError("labels must be a flat sequence of hashable values, one per row.")
    if any(label != label for label in listed):
        raise ValueError("labels holds NaN; give a row that has no group a label of its own.")
    codes: dict[Hashable, int] = {}
    return _coupling.Groups(
        np.array([codes.setdefault(label, len(codes)) for label in listed], dtype=np.int64),
        _checks.number("within", within),
        _checks.number("between", between),
        _checks.number("gamma", gamma),
    )


def tree(parents: Mapping[Any, Any] | Sequence[int | None], *, strength: float = 1.0) -> Coupling:
    """The coupling of orthogonal transfer (Zhou, Xiao and Wu, 2010) on a class tree.

    K_vv is the size of v's subtree, v included. K_uv is ``strength`` when one of the two nodes is
    an ancestor of the other, and otherwise 0. The authors' ``strength=1`` is not convex on every
    tree: ask the penalty's ``is_convex``, and lower it if need be.

    ``parents`` maps each child to its parent. Each key has a row, in the mapping's order; a parent
    that is no key is the root, whose vector is 0 and has no row. A sequence gives each row's
    parent by index, with -1 or None for the root.

    >>> tree({"animal": "root", "cat": "animal", "stone": "root"}).dense().tolist()
    [[2.0, 1.0, 0.0], [1.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    strength = _checks.number("strength", strength)
    if not isinstance(parents, Mapping):
        parents = dict(enumerate(_listed("parents", parents)))
        for row, parent in parents.items():
            known = isinstance(parent, numbers.Integral) and -1 <= int(parent) < len(parents)
            if not known and parent is not None:
                raise ValueError(
                    f"parents[{row}] is {parent!r}, but must be a row index below "
                    f"{len(parents)}, or -1 or None for the root."
                )
    if not parents:
        raise ValueError("parents is empty; map each child to its parent.")
    if not all(isinstance(_plain(parent), Hashable) for parent in parents.values()):
        raise TypeError("parents must map each child to its one parent, not to a list of nodes.")
    parents = {_plain(child): _plain(parent) for child, parent in parents.items()}
    rows = {node: row for row, node in enumerate(parents)}
    K = np.eye(len(rows))
    for node, row in rows.items():
        seen, ancestor = {node}, parents[node]
        while ancestor in rows:
            if ancestor in seen:
                raise ValueError(f"parents has a cycle through {ancestor!r}; it must be a tree.")
            seen.add(ancestor)
            above = rows[ancestor]
            K[row, above] = K[above, row] = strength
            K[above, above] += 1
            ancestor = parents[ancestor]
    return _coupling.Dense(K)
