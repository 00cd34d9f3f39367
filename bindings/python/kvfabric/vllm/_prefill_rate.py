"""How long this server takes to compute a token of a prompt, as its requests have seen it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm.platforms import current_platform

# Shorter prompts mostly show what a step costs.
FEWEST_TOKENS = 128
# Of the weight of earlier prompts, at each new one.
KEPT = 0.8
# Guesses for one rank, until the first prompt has been measured.
FLOPS_OF_A_GPU = 4e14
FLOPS_OF_A_CPU = 2e11


@dataclass
class Prompt:
    request: Any
    began: float
    tokens: int


class PrefillRate:
    def __init__(self, config: Any) -> None:
        model = config.model_config
        weights = 12 * model.get_total_num_hidden_layers() * model.get_hidden_size() ** 2
        flops = (FLOPS_OF_A_CPU if current_platform.is_cpu() else FLOPS_OF_A_GPU) * config.parallel_config.world_size
        self.per_token: float = 2 * weights / flops
        self.weight = 0.0
        self.prompts: dict[str, Prompt] = {}

    def seconds(self, tokens: int) -> float:
        return tokens * self.per_token

    def look(self, step: Any, visits: Mapping[str, Any]) -> None:
        for prompt in [prompt for prompt in self.prompts.values() if prompt.request.num_output_tokens]:
            self.finish(prompt.request)
        for request_id in step.preempted_req_ids or ():
            self.prompts.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            if visit := visits.get(new.req_id):
                tokens = visit.request.num_prompt_tokens - new.num_computed_tokens
                if tokens >= FEWEST_TOKENS and not visit.request.num_output_tokens:
                    self.prompts[new.req_id] = Prompt(visit.request, time.monotonic(), tokens)

    def finish(self, request: Any) -> None:
        """A least-squares fit through the origin, in which long prompts count most."""
        prompt = self.prompts.pop(request.request_id, None)
        if prompt and request.num_output_tokens:
            self.weight = KEPT * self.weight + prompt.tokens**2
            measured = (time.monotonic() - prompt.began) / prompt.tokens
            self.per_token += (measured - self.per_token) * prompt.tokens**2 / self.weight
