"""Runs cases in worker processes, so that a fault, a hang or a spoilt device costs one case."""

import multiprocessing
import queue
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.gpu.problems import Case

#: Builds the cases by name. Each worker calls it for itself, so it must be picklable.
Catalogue = Callable[[], dict[str, Case]]


def _serve(connection: Connection, catalogue: Catalogue) -> None:
    cases = catalogue()
    while True:
        name = connection.recv()
        torch.manual_seed(0)
        try:
            row = cases[name]()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            row = {"error": summary, "traceback": traceback.format_exc()}
            row["spoilt"] = not _device_works()
        connection.send(row)


def _device_works() -> bool:
    """Say whether CUDA can go on; after an illegal access or a broken capture it cannot."""
    try:
        return not torch.cuda.is_initialized() or bool(torch.rand(1, device="cuda") < 1)
    except RuntimeError:
        return False


class Worker:
    """A process that runs one case at a time, and is replaced when it has to be."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.process: Any = None

    def run(self, name: str, timeout: float) -> dict[str, Any]:
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, self.catalogue))
            self.process.start()
            theirs.close()
        try:
            self.connection.send(name)
            if self.connection.poll(timeout):
                row = self.connection.recv()
                if row.pop("spoilt", False):
                    self.stop()
                return row
            error = f"no answer in {timeout:.0f} s"
        except (EOFError, OSError):
            self.process.join(5)
            error = f"the process died with code {self.process.exitcode}"
        self.stop()
        return {"error": error}

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.connection.close()
            self.process = None


def run(
    catalogue: Catalogue, names: Iterable[str], *, workers: int, deadline: float, timeout: float
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each case's row as it ends. None outlasts ``deadline``, a ``time.monotonic`` time."""
    crew = [Worker(catalogue) for _ in range(workers)]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in crew:
        idle.put(worker)

    def attempt(name: str) -> tuple[str, dict[str, Any]]:
        start = time.monotonic()
        if start >= deadline:
            return name, {"error": "not run: out of time"}
        worker = idle.get()
        try:
            row = worker.run(name, min(timeout, deadline - start))
        finally:
            idle.put(worker)
        return name, {**row, "seconds": time.monotonic() - start}

    pool = ThreadPoolExecutor(workers)
    try:
        for future in as_completed([pool.submit(attempt, name) for name in names]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        for worker in crew:
            worker.stop()
