"""Spreading a stream of work over forked processes."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], num_workers: int, *, advice: str
) -> Generator[tuple[Item, Result], None, None]:
    """Yield each item with its result, in the order given. Only a few items are read ahead.

    :param advice: what an error advises when a worker has been killed.
    """
    if num_workers <= 1 or multiprocessing.current_process().daemon:  # which may have no children
        yield from ((item, work(item)) for item in items)
        return
    pool = ProcessPoolExecutor(num_workers, multiprocessing.get_context("fork"), _start_worker, (work, os.getpid()))
    running: deque[tuple[Item, Future[Result]]] = deque()

    def finished(num_left: int) -> Iterator[tuple[Item, Result]]:
        while len(running) > num_left:
            item, future = running.popleft()
            if future.exception():
                running.clear()  # or the later results would follow a gap
            yield item, future.result()

    try:
        try:
            for item in items:
                running.append((item, pool.submit(_run, item)))
                yield from finished(2 * num_workers)
        except ValueError:
            yield from finished(0)  # what came before the bad input is still worth having
            raise
        yield from finished(0)
    except BrokenProcessPool:
        raise MemoryError(f"A worker was killed, as the system does when memory runs out. {advice}") from None
    finally:
        pool.shutdown(cancel_futures=True)


_work: Callable[[Any], Any]


def _start_worker(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a fork has none of the library's threads
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _run(item: Any) -> Any:
    return _work(item)
