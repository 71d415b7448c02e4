"""Computations that must read numbers back from a device, run so that they wait for it together.

Each is written as a generator. Where it needs to know some numbers, it yields them as a vector and
is sent their values as a list. On the meta device, which has no values, every answer is 0.
"""

from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Task = Generator[Tensor, list[float], T]


def together(tasks: Sequence[Task[T]]) -> list[T]:
    """Return the tasks' results. Each round of questions costs one wait for each device."""
    results: dict[int, T] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(tasks)))
    while answers:
        questions: dict[torch.device, dict[int, Tensor]] = {}
        for index, answer in answers.items():
            try:
                question = tasks[index].send(answer)
                questions.setdefault(question.device, {})[index] = question.float()
            except StopIteration as end:
                results[index] = end.value
        answers = {}
        for asked in questions.values():
            joined = torch.cat([*asked.values()])
            values = iter([0.0] * len(joined) if joined.is_meta else joined.tolist())
            answers |= {index: [next(values) for _ in range(len(x))] for index, x in asked.items()}
    return [results[index] for index in range(len(tasks))]
