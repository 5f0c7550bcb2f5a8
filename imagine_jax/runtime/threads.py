"""An ordered, lazy `map` over a thread pool."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    prefetch_count: int | None = None,
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each of `items` in order, using `thread_count` threads.

    Unlike `Executor.map`, this submits only `prefetch_count` items (by default `thread_count`)
    beyond the one being yielded, so memory is bounded and `items` may be infinite. An exception or
    closing the generator cancels the calls that have not started, and waits for the others.
    """
    prefetch_count = thread_count if prefetch_count is None else prefetch_count
    futures: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(thread_count)
    try:
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > prefetch_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
