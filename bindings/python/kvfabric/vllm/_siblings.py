"""vLLM turns a request with several prompts or choices into one for each, and gives them all the same params."""

import re
from typing import Any, NamedTuple

from vllm import envs


class Sibling(NamedTuple):
    """Which part of a client's request one of vLLM's requests is."""

    family: str
    """What all parts of the client's request share."""
    prompt: int
    parent: str
    """What all choices of one prompt share."""
    choice: int


def of(request: Any) -> Sibling:
    """Only the id tells. A choice has "2_" before it, and a prompt "-2" before its random end."""
    choice = re.fullmatch(r"(\d{1,9})_(.*)", request.request_id, re.DOTALL)
    parent = choice[2] if choice else request.request_id
    random_end = "" if envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION else "-[0-9a-f]{8}"
    prompt = re.fullmatch(rf"(cmpl-.*)-(\d{{1,9}}){random_end}", parent, re.DOTALL)
    return Sibling(
        family=prompt[1] if prompt else parent,
        prompt=int(prompt[2]) if prompt else 0,
        parent=parent,
        choice=int(choice[1]) if choice else 0,
    )
