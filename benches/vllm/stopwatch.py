"""Times the model's steps inside a prefill server's worker, which loads this through `--worker-extension-cls`.

A shared machine's speed can drift by a third within minutes, which would drown a difference of 2%. So each step also
records its *compute*: the CPU time that the model's own arithmetic took. That is the same job whichever connector the
server has, and it runs at the very moment of the request, so it shows how fast the machine was for that request.

Compute leaves out a connector's hooks, which vLLM calls in each attention layer around the kernel. Being one thread's
CPU time, it also leaves out every wait, and the time that other threads take from the core.
"""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any


@dataclass
class Step:
    tokens: int
    compute: float
    start: float
    """By `time.monotonic`, which all of a machine's processes share."""
    end: float


class CpuTimer:
    """Adds up the CPU time of the `forward` methods that it watches."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def watch(self, owner: Any) -> None:
        forward: Callable[..., Any] = owner.forward

        def timed(*arguments: Any, **keywords: Any) -> Any:
            before = time.thread_time()
            result = forward(*arguments, **keywords)
            self.seconds += time.thread_time() - before
            return result

        owner.forward = timed


class Stopwatch:
    def __init__(self, model: Any, attention_layers: list[Any]) -> None:
        self.steps: list[Step] = []
        self.start = 0.0
        self.in_model = CpuTimer()
        self.in_attention = CpuTimer()
        self.in_kernels = CpuTimer()
        self.in_model.watch(model)
        for layer in attention_layers:
            self.in_attention.watch(layer)
            self.in_kernels.watch(layer.impl)
        model.register_forward_pre_hook(self.begin_step)
        model.register_forward_hook(self.end_step)

    def begin_step(self, _model: Any, _inputs: Any) -> None:
        for timer in (self.in_model, self.in_attention, self.in_kernels):
            timer.seconds = 0.0
        self.start = time.monotonic()

    def end_step(self, _model: Any, _inputs: Any, hidden_states: Any) -> None:
        assert self.in_kernels.seconds > 0, "this vLLM does not call its attention kernels through `impl.forward`"
        compute = self.in_model.seconds - self.in_attention.seconds + self.in_kernels.seconds
        self.steps.append(Step(tokens=len(hidden_states), compute=compute, start=self.start, end=time.monotonic()))


class WorkerExtension:
    """vLLM adds these methods to its worker, and `/collective_rpc` calls them."""

    model_runner: Any
    vllm_config: Any

    def start_stopwatch(self) -> None:
        attention_layers = self.vllm_config.compilation_config.static_forward_context.values()
        self.stopwatch = Stopwatch(self.model_runner.model, list(attention_layers))

    def take_steps(self) -> list[dict[str, Any]]:
        steps = [asdict(step) for step in self.stopwatch.steps]
        self.stopwatch.steps.clear()
        return steps
