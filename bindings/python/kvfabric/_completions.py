"""One queue for the ends of any number of hand-offs."""

import itertools
import math
import time
from typing import Any

from . import _native
from ._pending import DEAF_FOR, Pending
from .errors import ArgumentError


class Completions:
    """Gives hand-offs, writes and meetings as they end, at a cost that does not grow with those still under way.

    It keeps what it is given until then. It can serve several fabrics, and any thread may call it.
    """

    def __init__(self) -> None:
        self._queue = _native.Queue()
        self._numbers = itertools.count()
        self._under_way: dict[int, Pending[Any]] = {}

    def add(self, pending: Pending[Any]) -> None:
        if not isinstance(pending, Pending):
            raise ArgumentError(f"{pending!r} is not under way; give what send, receive, write or connect returns")
        number = next(self._numbers)
        self._under_way[number] = pending
        self._queue.add(pending._operation, number)

    def next(self, timeout: float | None = None) -> Pending[Any] | None:
        """The next that has ended, well or not, or None if none has within `timeout`. Its `id` says which it is."""
        end = math.inf if timeout is None else time.monotonic() + timeout
        while (number := self._queue.next(min(DEAF_FOR, end - time.monotonic()))) is None:
            if not time.monotonic() < end:
                return None
        return self._under_way.pop(number)

    def fileno(self) -> int:
        """For `select` or an event loop: it is readable while `next` may have something. Never read from it."""
        return self._queue.fileno()

    def __len__(self) -> int:
        return len(self._under_way)
