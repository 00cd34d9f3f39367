"""Asks one way once, checks that its KV really came over the link, and records the times."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from cpu import cpu_seconds, paused, taken_seconds, wait_until_quiet
from hosts import Hosts
from stopwatch import Step
from ways import TOKEN_BYTES, Prompt, Way, call_worker, servers

# Long enough for the ticks in which Linux counts CPU time to matter little.
WAITING_TRANSFER_SECONDS = 5


@dataclass
class Answer:
    token: int
    time: float


@dataclass
class Sample:
    """One way's answers to prompts that were sent at once. Times are in seconds."""

    tokens: list[int]
    ttft: float
    """The mean, if there were several prompts."""
    prefill: float
    """From the scheduling of a prompt to the prefill server's own token, by vLLM's metric. A mean too."""
    compute: float
    """Of all the steps. See stopwatch.py."""
    delay: float
    """What the prompts waited for besides compute. See `delay_of`."""
    transfer: float
    """What the link needs for the prompts' plain KV bytes, or 0 on the fast link."""
    foreign_cpu: float
    """The cores that other programs and the hypervisor took meanwhile."""


class Bench:
    def __init__(self, hosts: Hosts, ways: list[Way]) -> None:
        self.hosts = hosts
        self.processes = {process for way in ways for process in way.processes()}

    def sample(self, way: Way, prompts: list[Prompt], bytes_per_second: float | None) -> Sample:
        call_worker(way.prefill, "take_steps")
        prefill_before = way.prefill.metric("request_prefill_time_seconds_sum")
        with self.checking(way, prompts), self.hosts.kv_link(bytes_per_second), self.alone(way):
            foreign_before = self.foreign_seconds()
            with ThreadPoolExecutor(len(prompts)) as pool:
                sent = time.monotonic()
                answers = list(pool.map(lambda prompt: ask(way, prompt), prompts))
            seconds = time.monotonic() - sent
            foreign_cpu = max(0, self.foreign_seconds() - foreign_before) / seconds
        prefill = way.prefill.metric("request_prefill_time_seconds_sum") - prefill_before
        steps = [Step(**step) for step in call_worker(way.prefill, "take_steps")]
        if sum(step.tokens for step in steps) != sum(map(len, prompts)):
            raise RuntimeError(f"{way.name}: the prefill server did not compute just the prompts, but {steps}")
        return Sample(
            tokens=[answer.token for answer in answers],
            ttft=statistics.mean(answer.time - sent for answer in answers),
            prefill=prefill / len(prompts),
            compute=sum(step.compute for step in steps),
            delay=delay_of(sent, steps, answers, len(prompts[0])),
            transfer=kv_bytes(prompts) / bytes_per_second if bytes_per_second else 0,
            foreign_cpu=foreign_cpu,
        )

    def waiting_cpu(self, way: Way, prompt: Prompt) -> float:
        """The share of a core that the decode server takes while KV only trickles in.

        Behind a proxy, a decode server waits only during the transfer. So for every way alike, the link is made very
        slow, and the time is that in which the middle half of the bytes arrive.
        """
        size = kv_bytes([prompt])
        with self.checking(way, [prompt]), self.hosts.kv_link(size / WAITING_TRANSFER_SECONDS), self.alone(way):
            first_byte = self.hosts.kv_link_bytes()
            with ThreadPoolExecutor(1) as pool:
                answer = pool.submit(ask, way, prompt)
                servers.eventually(lambda: answer.done() or self.hosts.kv_link_bytes() - first_byte > size / 4)
                began = time.monotonic()
                before = cpu_seconds([way.decode])
                servers.eventually(lambda: answer.done() or self.hosts.kv_link_bytes() - first_byte > size * 3 / 4)
                share = (cpu_seconds([way.decode]) - before) / (time.monotonic() - began)
                answer.result()
        return share

    def foreign_seconds(self) -> float:
        ours = cpu_seconds(self.processes) + time.process_time()
        return taken_seconds([self.hosts.prefill.core, self.hosts.decode.core]) - ours

    @contextmanager
    def alone(self, way: Way) -> Iterator[None]:
        """Gives the cores to one way. Even an idle vLLM server takes 2% of a core, as much as a target allows."""
        with paused(self.processes - set(way.processes())):
            wait_until_quiet(self.processes)
            yield

    @contextmanager
    def checking(self, way: Way, prompts: list[Prompt]) -> Iterator[None]:
        """A decode server that computed the prompt, or got its KV by another path, would only seem fast."""
        if not way.decode:
            yield
            return
        before = self.hosts.kv_link_bytes()
        with servers.counting(way.decode) as counts:
            yield
        # Decode computes each prompt's last token, for its logits.
        needed = sum(len(prompt) - 1 for prompt in prompts)
        if counts["loaded"] < needed or counts["computed"] > len(prompts):
            raise RuntimeError(f"{way.name}: the decode server should have loaded {needed} tokens, but has {counts}")
        carried = self.hosts.kv_link_bytes() - before
        if not needed * TOKEN_BYTES <= carried <= 1.1 * kv_bytes(prompts):
            raise RuntimeError(f"{way.name}: the link carried {carried} bytes for {kv_bytes(prompts)} bytes of KV")


def kv_bytes(prompts: list[Prompt]) -> int:
    return TOKEN_BYTES * sum(map(len, prompts))


def ask(way: Way, prompt: Prompt) -> Answer:
    token = way.first_token(prompt)
    return Answer(token, time.monotonic())


def delay_of(sent: float, steps: list[Step], answers: list[Answer], prompt_tokens: int) -> float:
    """For one prompt, this is its TTFT less its compute.

    With several, waiting for another's compute is no delay. So it is the time that prefill lost between its steps and
    within them, and for each step that ended prompts, their mean wait from then to their tokens. A transfer that starts
    only after each step so adds all its time, though later steps overlap it.
    """
    delay = steps[-1].end - sent - sum(step.compute for step in steps)
    times = sorted(answer.time for answer in answers)
    computed = 0
    for step in steps:
        # The prompts are of one length, and vLLM ends one before it starts the next.
        ended = times[computed // prompt_tokens : (computed + step.tokens) // prompt_tokens]
        computed += step.tokens
        if ended:
            delay += statistics.mean(ended) - step.end
    return delay
