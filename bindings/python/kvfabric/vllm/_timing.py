"""How long a request decoded, for a router that cannot see its first token because the answer is not streamed."""

import time
from typing import Any

from . import _params


class Timing:
    """A request is looked at only in the steps between its first and the one that gives its first token."""

    def __init__(self) -> None:
        self.queued: dict[str, Any] = {}
        self.started: dict[str, Any] = {}
        self.first_token_at: dict[str, float] = {}

    def add(self, request: Any) -> None:
        if is_timed(request):
            self.queued[request.request_id] = request

    def look(self, step: Any) -> None:
        """vLLM plans a step as soon as it has taken in the tokens of an earlier one."""
        for request_id, request in list(self.started.items()):
            if request.num_output_tokens:
                self.first_token_at[request_id] = time.monotonic()
                del self.started[request_id]
        for new in step.scheduled_new_reqs if self.queued else ():
            if new.req_id in self.queued:
                self.started[new.req_id] = self.queued.pop(new.req_id)

    def finish(self, request: Any) -> float | None:
        """The seconds since its first token, or None if it did not ask."""
        if not is_timed(request):
            return None
        self.queued.pop(request.request_id, None)
        self.started.pop(request.request_id, None)
        now = time.monotonic()
        return now - self.first_token_at.pop(request.request_id, now)


def is_timed(request: Any) -> bool:
    return (_params.ours(request) or {}).get("timed") is True
