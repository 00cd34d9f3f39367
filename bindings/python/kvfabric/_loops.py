"""Wakes asyncio tasks through one descriptor for each loop, so that no thread of a fabric ever needs the GIL."""

import asyncio
import itertools

from . import _native


class Waiters:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.queue = _native.Queue()
        self.numbers = itertools.count()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.queue.fileno(), self.wake)

    def wake(self) -> None:
        while (number := self.queue.next(0)) is not None:
            if (future := self.futures.get(number)) and not future.done():
                future.set_result(None)


_by_loop: dict[asyncio.AbstractEventLoop, Waiters] = {}


async def until_done(operation: _native.Operation) -> None:
    if operation.done():
        return
    loop = asyncio.get_running_loop()
    waiters = _by_loop.get(loop) or _by_loop.setdefault(loop, Waiters(loop))
    number = next(waiters.numbers)
    future = waiters.futures[number] = loop.create_future()
    try:
        waiters.queue.add(operation, number)
        await future
    finally:
        del waiters.futures[number]
        if not waiters.futures:
            loop.remove_reader(_by_loop.pop(loop).queue.fileno())
