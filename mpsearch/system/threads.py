"""Runs small inputs side by side, since ONNX Runtime keeps several cores busy only on large tensors."""

import math
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_LARGE_TENSOR = 100_000
_MOST_THREADS = 4


def usual_size(shapes: Collection[Sequence[int]]) -> float:
    return sum(map(math.prod, shapes)) / (len(shapes) or 1)


def threads_for(shapes: Collection[Sequence[int]]) -> int:
    """Returns how many runs to make at once, of a model whose tensors have these shapes."""
    return min(os.cpu_count() or 1, _MOST_THREADS) if usual_size(shapes) < _LARGE_TENSOR else 1


def in_order(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """As `map`, but it works on up to `threads` items at once. With one, the work is done in the caller's thread."""
    if threads == 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) == threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
